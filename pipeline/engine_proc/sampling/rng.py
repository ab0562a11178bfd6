"""Random numbers from a seed and a position, so that batching and replay cannot change them."""

MASK = 2**64 - 1


def random_bits(seed: int, position: int) -> int:
    """Returns 64 random bits. The seed is mixed first, so that nearby seeds share no sequence."""
    return _mix(_mix(seed) + position)


def uniform(seed: int, position: int) -> float:
    """Returns a random number in [0, 1)."""
    return (random_bits(seed, position) >> 11) / 2**53


def _mix(value: int) -> int:
    """One round of SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) & MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31

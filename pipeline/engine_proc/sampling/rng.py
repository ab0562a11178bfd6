"""Randomness as a function of seed and position, so that no neighbour or replay can change it."""

MASK = 2**64 - 1


def scramble(seed: int, position: int) -> int:
    """64 well-mixed bits. The seed is mixed first, so that nearby seeds share no sequence."""
    return _mix(_mix(seed) + position)


def uniform(seed: int, position: int) -> float:
    """In [0, 1)."""
    return (scramble(seed, position) >> 11) / 2**53


def _mix(value: int) -> int:
    """One round of SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) & MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31

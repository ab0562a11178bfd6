"""Guesses that a request will go on as it did the last time that it had these tokens."""

from array import array

# After a repeat of so many tokens, guess so many.
DRAFT_LENGTHS = ((12, 11), (6, 5), (3, 2))
MAX_NGRAM = DRAFT_LENGTHS[0][0]


class NgramProposer:
    """One request's. A wrong guess costs rows in a step, so misses make it wait for more proof."""

    def __init__(self) -> None:
        self._extra_match = 0  # tokens that a repeat must have, beyond the ladder's
        self._paused_until = 0

    def pause(self, length: int) -> None:
        """After a crash, which may have come in a draft, so that a second shows its position."""
        self._paused_until = length + 2 * MAX_NGRAM

    def propose(self, tokens: "array[int]", limit: int) -> list[int]:
        if len(tokens) < self._paused_until:
            return []
        raw, size, found = tokens.tobytes(), tokens.itemsize, (0, 0)
        for length, count in reversed(DRAFT_LENGTHS):
            tail, end = raw[-(length + self._extra_match) * size :], len(raw) - size
            while (at := raw.rfind(tail, 0, end)) > 0 and at % size:
                end = at + len(tail) - 1
            if at < 0:
                break
            found = (at + len(tail)) // size, min(count, limit)
        start, count = found
        # A repeat that overlaps the end is a loop, which goes round again.
        return [tokens[start + n % (len(tokens) - start)] for n in range(count)]

    def record(self, accepted: int) -> None:
        self._extra_match = (
            max(0, self._extra_match - accepted)
            if accepted
            else min(self._extra_match + 1, MAX_NGRAM)
        )

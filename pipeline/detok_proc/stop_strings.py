"""Finds the first stop string to end in a stream of text, however the text is split."""

from bisect import bisect_left


class StopStrings:
    """A sorted list, not an automaton: building one for a long list would pause other streams."""

    def __init__(self, stops: list[str]) -> None:
        self.held = ""  # the longest end of the text that begins a stop string
        self.matched: str | None = None
        self._stops = tuple(sorted(stops))
        self._initials = frozenset(stop[0] for stop in stops)

    def scan(self, text: str) -> tuple[str, bool]:
        """Returns the text that is now safe to send, and whether a stop string follows it."""
        if not self.held and self._initials.isdisjoint(text):
            return text, False
        start, scanned, text = 0, len(self.held), self.held + text
        for end in range(scanned + 1, len(text) + 1):
            while not self._begins_a_stop(text[start:end]):
                start += 1
            if text.endswith(self._stops, start, end):
                ending = (stop for stop in self._stops if text.endswith(stop, start, end))
                self.matched = max(ending, key=len)
                return text[: end - len(self.matched)], True
        self.held = text[start:]
        return text[:start], False

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

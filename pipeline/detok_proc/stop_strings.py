"""Finds the first stop string to end in a stream of text, however the text is split."""

from bisect import bisect_left


class StopList:
    """A request's stop strings, sorted once for all its choices.

    Building an automaton instead would pause other streams if the list is long.
    """

    def __init__(self, stops: list[str]) -> None:
        self.sorted = tuple(sorted(set(stops)))
        self.initials = frozenset(stop[0] for stop in stops)
        self.finals = frozenset(stop[-1] for stop in stops)

    def begins_with(self, text: str) -> bool:
        """Returns whether any stop string begins with the text."""
        index = bisect_left(self.sorted, text)
        return index < len(self.sorted) and self.sorted[index].startswith(text)


class StopStrings:
    """Scans one choice's text, and holds back what could be the start of a stop string."""

    def __init__(self, stops: StopList) -> None:
        self.held = ""  # the longest suffix of the text that begins a stop string
        self.matched: str | None = None
        self._stops = stops

    def scan(self, text: str) -> tuple[str, bool]:
        """Returns the text that is now safe to send, and whether a stop string follows it."""
        stops = self._stops
        if not self.held and stops.initials.isdisjoint(text):
            return text, False
        start, scanned, text = 0, len(self.held), self.held + text
        for end in range(scanned + 1, len(text) + 1):
            while not stops.begins_with(text[start:end]):
                start += 1
            if text[end - 1] in stops.finals and text.endswith(stops.sorted, start, end):
                ending = (stop for stop in stops.sorted if text.endswith(stop, start, end))
                self.matched, self.held = max(ending, key=len), ""
                return text[: end - len(self.matched)], True
        self.held = text[start:]
        return text[:start], False

    def release(self) -> str:
        """Returns the text that was held as the possible start of a stop string."""
        held, self.held = self.held, ""
        return held

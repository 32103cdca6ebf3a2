"""A request's stop strings, indexed so that a search costs time by the new text, not by the strings' size."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Match(NamedTuple):
    """Where a stop string is in a text. The least match is the one that ends first, and of those the longest."""

    end: int
    start: int
    stop: str


class StopStrings:
    """It holds no state of an output, so all outputs of a request share one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops))
        self._first_characters = {stop[0] for stop in self._sorted}
        self._by_last_character: dict[str, tuple[str, ...]] = {}
        for stop in sorted(self._sorted, key=len):  # Each goes in front, so the longest comes first.
            self._by_last_character[stop[-1]] = (stop, *self._by_last_character.get(stop[-1], ()))

    def matches(self, text: str, searched: int) -> Iterator[Match]:
        """The matches that end after the first `searched` characters, from the least on."""
        for end in range(searched + 1, len(text) + 1):
            stops = self._by_last_character.get(text[end - 1])
            if stops and text.endswith(stops, 0, end):
                yield from (Match(end, end - len(stop), stop) for stop in stops if text.endswith(stop, 0, end))

    def partial_match(self, text: str, start: int = 0) -> int:
        """The first position from `start` on where the rest of the text is an unfinished stop string, or its length.

        A position that is passed over can never start a match, so a caller need not have it tried again.
        """
        for position in range(start, len(text)):
            if text[position] in self._first_characters:
                rest = text[position:]
                following = bisect_right(self._sorted, rest)  # Strings that continue `rest` sort right after it.
                if following < len(self._sorted) and self._sorted[following].startswith(rest):
                    return position
        return len(text)

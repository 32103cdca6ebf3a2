"""Finding stop strings in streamed text, without ever letting part of one through."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._first_characters = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # Text that may be the start of a stop string.
        self.matched: str | None = None

    def add(self, text: str, tentative: str = "", *, armed: bool = True) -> str:
        """Takes new text, and returns what is safe to show. After a match, that is the output's last text.

        `tentative` is text that the detokenizer has not made final. It is searched too, since a match ends the
        output and so makes it final. Before `min_tokens` the matcher is not `armed`: it lets complete stop
        strings through, but still holds back the start of one.
        """
        text = self.held + text
        whole = text + tentative
        if armed and (found := self._find(whole)):
            end, start, self.matched = min(found)  # The one that ends first, so that token boundaries do not matter.
            self.held = ""
            return whole[: end if self._include_stop else start]
        safe = max(len(text) - self._longest + 1, 0)
        while safe < len(text) and not self._may_begin(text, safe):
            safe += 1
        self.held = text[safe:]
        return text[:safe]

    def _find(self, text: str) -> list[tuple[int, int, str]]:
        """The end, start and text of each stop string's first occurrence."""
        return [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]

    def _may_begin(self, text: str, at: int) -> bool:
        """Whether the text from `at` on is the start of some stop string."""
        if text[at] not in self._first_characters:
            return False
        rest = text[at:]
        return any(len(stop) > len(rest) and stop.startswith(rest) for stop in self._stops)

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

        `tentative` follows `text` if the output ends here, which a match makes so. While the matcher is
        not `armed`, whole stop strings pass; one that has only begun may still match later.
        """
        text = self.held + text
        whole = text + tentative
        if armed and (found := [(at + len(stop), at, stop) for stop in self._stops if (at := whole.find(stop)) >= 0]):
            end, start, self.matched = min(found)  # The first to be complete, however the text was cut.
            self.held = ""
            return whole[: end if self._include_stop else start]
        safe = next(
            (at for at in range(max(len(text) - self._longest + 1, 0), len(text)) if self._may_begin(text, at)),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]

    def _may_begin(self, text: str, at: int) -> bool:
        if text[at] not in self._first_characters:
            return False
        rest = text[at:]
        return any(len(stop) > len(rest) and stop.startswith(rest) for stop in self._stops)

"""Finding stop strings in streamed text, without ever letting part of one through.

A stop string matches the text that the caller sees. It also matches that text with the skipped special tokens put
back, but it must cover such a token whole: `"<|im_end|>"` ends an output at that token, and `"end"` does not.
"""

from tailrace_executor.postproc.stop_strings import Match, StopStrings

# What a character of `_FullText` is: visible, the first of a skipped token, or a later one of a skipped token.
_VISIBLE, _SKIPPED_START, _SKIPPED_REST = "v", "s", "-"


class StopMatcher:
    """The search in one output's text."""

    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._full: _FullText | None = None  # Made at the first skipped token, before which the two texts are equal.
        self._partial_start = 0  # Where in `held` an unfinished match of the visible text starts.
        self.held = ""  # Text that may be the start of a stop string.
        self.matched: str | None = None

    def add(self, text: str, tentative: str = "", *, skipped: str = "", armed: bool = True) -> str:
        """Takes new text, and returns what is safe to show. After a match, that is the output's last text.

        `tentative` is text that the detokenizer has not made final. It is searched too, since a match ends the
        output and so makes it final. `skipped` is a special token that comes after both, and is not shown.
        Before `min_tokens` the matcher is not `armed`: it lets complete stop strings through, but still holds
        back the start of one.
        """
        final = self.held + text
        whole = final + tentative
        match = next(self._stops.matches(whole, len(self.held)), None) if armed else None
        partial_start = safe = self._stops.partial_match(final, self._partial_start)
        if skipped and not self._full:
            self._full = _FullText(self._stops, self.held)
        if self._full:
            full_match = self._full.add(text, tentative, skipped, len(whole))
            if armed and full_match:
                match = min(match or full_match, full_match)
            safe = min(safe, max(len(final) - self._full.held_back, 0))
        if match:
            self.held, self.matched = "", match.stop
            return whole[: match.end if self._include_stop else match.start]
        self.held, self._partial_start = final[safe:], partial_start - safe
        return final[:safe]


class _FullText:
    """The search in an output's text with its skipped tokens put back."""

    def __init__(self, stops: StopStrings, held: str) -> None:
        self._stops = stops
        self._held = held
        self._kinds = _VISIBLE * len(held)  # One for each character of `_held`.
        self._ahead = 0  # Tentative characters that were taken as final, because a skipped token followed them.

    @property
    def held_back(self) -> int:
        """How many of the last final characters of the visible text belong to an unfinished match."""
        return self._kinds.count(_VISIBLE) - self._ahead

    def add(self, text: str, tentative: str, skipped: str, visible_length: int) -> Match | None:
        """Returns the first match, with its positions in a visible text that now has `visible_length` characters."""
        new = text + tentative
        taken = min(self._ahead, len(new))
        cut = len(new) if skipped else max(len(text), taken)
        final = self._held + new[taken:cut] + skipped
        kinds = self._kinds + _VISIBLE * (cut - taken)
        if skipped:
            kinds += _SKIPPED_START + _SKIPPED_REST * (len(skipped) - 1)
        matches = self._stops.matches(final + new[cut:], len(self._held))
        partial_start = self._stops.partial_match(final)
        self._held, self._kinds, self._ahead = final[partial_start:], kinds[partial_start:], cut - len(text)

        kinds += _VISIBLE * (len(new) - cut)
        for end, start, stop in matches:
            if not (kinds.startswith(_SKIPPED_REST, start) or kinds.startswith(_SKIPPED_REST, end)):
                end, start = (max(visible_length - kinds.count(_VISIBLE, position), 0) for position in (end, start))
                return Match(end, start, stop)
        return None

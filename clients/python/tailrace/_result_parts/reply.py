"""What `CompletionOutput.message` is made from: one output's text, parsed as far as it has been read."""

import json
import threading
from typing import Any

from tailrace._result_parts.reply_parser import Piece, ReplyParser, load_templates
from tailrace._result_parts.vocabulary import Vocabulary
from tailrace_rpc.datapath.ledger import OutputState, RequestState

_TAIL_TOKENS = 64  # Far more than a chat template writes of a reply.


class Reply:
    """A pickle or a deep copy has the pieces of the whole text, and no parser."""

    def __init__(self, request: RequestState, output: OutputState, template_json: str, vocabulary: Vocabulary) -> None:
        self._request, self._output = request, output
        self._template_json, self._vocabulary = template_json, vocabulary
        self._parser: ReplyParser | None = None
        self._pieces: list[list[Piece]] = []  # For each of the output's `texts`.
        self._last_pieces: list[Piece] | None = None  # What the parser held back until the end.
        self._lock = threading.Lock()

    def pieces(self, start: int, stop: int, with_end: bool) -> list[Piece]:
        """Of the output's `texts[start:stop]`. `with_end` says that no text follows those."""
        with self._lock:
            if self._last_pieces is None and (stop > len(self._pieces) or with_end):
                self._parse(stop, with_end)
        found = [piece for pieces in self._pieces[start:stop] for piece in pieces]
        return found + (self._last_pieces or []) if with_end else found

    def __getstate__(self) -> dict[str, Any]:
        self.pieces(0, len(self._output.texts), True)
        return {"_pieces": self._pieces, "_last_pieces": self._last_pieces}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _output=OutputState([], ""))

    def _parse(self, stop: int, with_end: bool) -> None:
        texts, tools_json = self._output.texts[len(self._pieces) : stop], self._request.tools_json
        if (templates := load_templates(self._template_json, bool(tools_json))) is None:
            self._pieces += ([("content", text)] for text in texts)
            self._last_pieces = [] if with_end else None
            return
        if self._parser is None:
            tail = (self._vocabulary.get(token) or "" for token in self._request.prompt_token_ids[-_TAIL_TOKENS:])
            self._parser = ReplyParser(templates, "".join(tail), json.loads(tools_json or "[]"))
        self._pieces += map(self._parser.feed, texts)
        self._last_pieces = self._parser.finish() if with_end else None


def join_pieces(pieces: list[Piece]) -> dict[str, Any]:
    """As a message's keys. Only the kinds that have a piece are there."""
    joined: dict[str, Any] = {}
    for kind, value in pieces:
        joined[kind] = joined[kind] + value if kind in joined else value
    return joined

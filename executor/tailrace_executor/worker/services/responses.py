"""Turns a request's growing state into Generate's messages, each small enough for any client."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from tailrace_rpc.datapath.ledger import Ledger, Matrix, RequestState, Track
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.logprobs import to_message
from tailrace_rpc.v1 import inference_pb2 as pb

_SENT = pb.PostprocResult()  # Takes the place of a result that need not be kept.
_ROWS = 256  # Tokens, or rows of logprobs, in one message.


@dataclass
class _Sent:
    """How much of one output has been sent."""

    tokens: int = 0
    texts: int = 0
    results: int = 0
    finish: bool = False


class Responder:
    """Nothing is queued: a slow reader costs no more than the state itself, and gets larger deltas."""

    def __init__(self, state: RequestState, ledger: Ledger) -> None:
        self.is_finished = False
        self.abandoned = ""  # Why, once it is.
        self._state = state
        self._ledger = ledger
        self._sent_prompt = state.prompt_token_ids  # The link replaces this list, and never changes it.
        self._accepted = self._computed = False
        self._sent = [_Sent() for _ in state.tracks]

    @property
    def unsent_bytes(self) -> int:
        """Roughly, and without logits, which are bounded when the request starts."""
        total = 0
        for track, sent in zip(self._state.tracks, self._sent, strict=True):
            total += (8 if track.logprobs is None else track.logprobs.type.itemsize) * (len(track.tokens) - sent.tokens)
            total += sum(result.ByteSize() for result in track.results[sent.results :])
        return total

    def abandon(self, cause: str) -> None:
        """Sends no more, and lets go of what is large."""
        self.is_finished, self.abandoned = True, cause
        with self._ledger.lock:
            if self._state.done:
                self._let_go()
            else:  # Their regions may be released only once the request is settled.
                self._state.on_done.append(self._let_go)

    async def news(self) -> None:
        state, future = self._state, asyncio.get_running_loop().create_future()
        with self._ledger.lock:
            if state.done or self._marks() != self._sent:
                return
            state.on_news.append(future)
        await future

    def take(self) -> Iterator[pb.GenerateResponse]:
        state = self._state
        with self._ledger.lock:
            marks, done = self._marks(), state.done
            accepted, cached_tokens = state.sender is not None, state.cached_tokens
        for response in () if self.abandoned else self._responses(marks, accepted, cached_tokens):
            yield response
            if self.abandoned:
                return
        self.is_finished |= done

    def _marks(self) -> list[_Sent]:
        return [
            _Sent(len(track.tokens), len(track.texts), len(track.results), bool(track.finish))
            for track in self._state.tracks
        ]

    def _let_go(self) -> None:
        self._state.context_logits = None
        for track in self._state.tracks:
            track.logits, track.logprobs, track.prompt_logprobs, track.results = None, None, None, []

    def _responses(
        self, marks: list[_Sent], accepted: bool, cached_tokens: int | None
    ) -> Iterator[pb.GenerateResponse]:
        state = self._state
        if accepted and not self._accepted:
            self._accepted = True
            yield pb.GenerateResponse(
                accepted=pb.PromptAccepted(
                    prompt_token_ids=state.prompt_token_ids if state.prompt_token_ids != self._sent_prompt else (),
                    context_logits=_shape(state.context_logits),
                    generation_logits=_shape(state.tracks[0].logits),
                )
            )
        if cached_tokens is not None and not self._computed:
            self._computed = True
            yield from self._logits(None, 0, state.context_logits.max_rows if state.context_logits else 0)
            yield pb.GenerateResponse(computed=pb.PromptComputed(cached_tokens=cached_tokens))
        for index, (track, sent, mark) in enumerate(zip(state.tracks, self._sent, marks, strict=True)):
            if mark != sent:
                yield from self._output(index, track, sent, mark)
        self._sent = marks

    def _output(self, index: int, track: Track, sent: _Sent, mark: _Sent) -> Iterator[pb.GenerateResponse]:
        for start in range(0, len(track.prompt_logprobs or ()), _ROWS) if mark.tokens and not sent.tokens else ():
            assert track.prompt_logprobs is not None
            rows = to_message(track.prompt_logprobs.rows(start, start + _ROWS))
            yield pb.GenerateResponse(prompt_logprobs=pb.PromptLogprobs(index=index, rows=rows))
        yield from self._logits(index, sent.tokens, mark.tokens)
        texts = sent.texts
        for start in range(sent.tokens, mark.tokens, _ROWS) or [mark.tokens]:
            stop = min(start + _ROWS, mark.tokens)
            delta = pb.OutputDelta(index=index, token_ids=track.tokens[start:stop])
            if track.logprobs is not None:
                delta.logprobs.CopyFrom(to_message(track.logprobs.rows(start, stop)))
            # A piece of text takes a token or more, so the share of an earlier delta is at most this.
            last_text = mark.texts if stop == mark.tokens else max(texts, mark.texts - (mark.tokens - stop) - 1)
            delta.text, texts = "".join(track.texts[texts:last_text]), last_text
            for place in range(sent.results, mark.results) if stop == mark.tokens else ():
                if len(delta.postprocess_results) == _ROWS or delta.ByteSize() > PAGE_BYTES:
                    yield pb.GenerateResponse(delta=delta)
                    delta = pb.OutputDelta(index=index)
                delta.postprocess_results.append(track.results[place])
                track.results[place] = _SENT
            if stop == mark.tokens and track.finish and mark.finish:
                delta.finish.CopyFrom(track.finish)
            yield pb.GenerateResponse(delta=delta)

    def _logits(self, index: int | None, first_row: int, stop_row: int) -> Iterator[pb.GenerateResponse]:
        """It holds no view across a yield, so that `abandon` frees the region."""

        def matrix() -> Matrix | None:
            return self._state.context_logits if index is None else self._state.tracks[index].logits

        def piece(start: int, stop: int) -> bytes:
            own = matrix()
            assert own
            return bytes(own.memory.view(stop)[start:].data)

        row_bytes = getattr(matrix(), "row_bytes", 0)
        for start in range(first_row * row_bytes, stop_row * row_bytes, PAGE_BYTES):
            data = piece(start, min(start + PAGE_BYTES, stop_row * row_bytes))
            yield pb.GenerateResponse(logits=pb.LogitsChunk(index=index, data=data))


def _shape(matrix: Matrix | None) -> pb.LogitsShape | None:
    return pb.LogitsShape(max_rows=matrix.max_rows, columns=matrix.columns, dtype=matrix.dtype) if matrix else None

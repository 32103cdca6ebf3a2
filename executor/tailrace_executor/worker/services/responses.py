"""Turns a request's growing state into Generate's messages, each well under gRPC's default limit of 4 MiB."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from tailrace_rpc.datapath.ledger import Ledger, LogitsBuffer, Matrix, OutputState, RequestState
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.logprobs import to_message
from tailrace_rpc.v1 import inference_pb2 as pb

_ALREADY_SENT = pb.PostprocResult()  # Replaces a post-processor's result once that is sent, to free it.
_ROWS_PER_MESSAGE = 256  # Tokens, or rows of logprobs, in one message.


@dataclass
class _Progress:
    """How much of one output has arrived, or has been sent."""

    tokens: int = 0
    texts: int = 0
    results: int = 0
    finish: bool = False


class Responder:
    """Serves one Generate call. Messages are built on demand, so a slow reader just gets larger deltas."""

    def __init__(self, state: RequestState, ledger: Ledger) -> None:
        self.is_finished = False
        self.abandoned = ""  # The cause, once `abandon` is called.
        self._state = state
        self._ledger = ledger
        # The ids that the caller sent. If the worker's prompt differs, the state gets a new array.
        self._given_prompt = state.prompt_token_ids
        self._accepted = self._computed = False
        self._matrices_wanted: list[Matrix] = (
            ["logits", "hidden_states"] if state.outputs[0].hidden_dtype else ["logits"]
        )
        self._sent = [_Progress() for _ in state.outputs]

    @property
    def unsent_bytes(self) -> int:
        """An estimate. It leaves out logits, whose room in the arena was reserved when the request started."""
        total = 0
        for output, sent in zip(self._state.outputs, self._sent, strict=True):
            total += (8 if output.logprobs is None else output.logprobs.type.itemsize) * (
                len(output.tokens) - sent.tokens
            )
            total += sum(result.ByteSize() for result in output.results[sent.results :])
        return total

    def abandon(self, cause: str) -> None:
        """Stops sending, and frees the logits, hidden states, logprobs and post-processor results."""
        self.is_finished, self.abandoned = True, cause
        with self._ledger.lock:
            if self._state.done:
                self._release_buffers()
            else:  # A region of the arena may be released only after its request is settled.
                self._state.on_done.append(self._release_buffers)

    async def wait_for_update(self) -> None:
        state, future = self._state, asyncio.get_running_loop().create_future()
        with self._ledger.lock:
            if state.done or self._arrived() != self._sent:
                return
            state.on_update.append(future)
        await future

    def take(self) -> Iterator[pb.GenerateResponse]:
        """The messages for all that has arrived since the last call."""
        state = self._state
        with self._ledger.lock:
            arrived, done = self._arrived(), state.done
            accepted, cached_tokens = state.sender is not None, state.cached_tokens
        if self.abandoned:
            return
        for response in self._responses(arrived, accepted, cached_tokens):
            yield response
            if self.abandoned:
                return
        self.is_finished |= done

    def _arrived(self) -> list[_Progress]:
        return [
            _Progress(len(output.tokens), len(output.texts), len(output.results), bool(output.finish))
            for output in self._state.outputs
        ]

    def _release_buffers(self) -> None:
        self._state.context_logits = self._state.context_hidden_states = None
        for output in self._state.outputs:
            output.hidden_states = output.context_hidden_states = None
            output.logits, output.logprobs, output.prompt_logprobs, output.results = None, None, None, []

    def _responses(
        self, arrived: list[_Progress], accepted: bool, cached_tokens: int | None
    ) -> Iterator[pb.GenerateResponse]:
        state = self._state
        if accepted and not self._accepted:
            self._accepted = True
            yield pb.GenerateResponse(
                accepted=pb.PromptAccepted(
                    prompt_token_ids=state.prompt_token_ids if state.prompt_token_ids != self._given_prompt else (),
                    context_logits=_shape(state.context_logits),
                    generation_logits=_shape(state.candidates[0].logits),
                    context_hidden_states=_shape(state.context_hidden_states),
                    generation_hidden_states=_shape(state.candidates[0].hidden_states),
                )
            )
        if cached_tokens is not None and not self._computed:
            self._computed = True
            yield from self._matrices(None, 0, None)
            computed = pb.PromptComputed(cached_tokens=cached_tokens, prefill_seconds=state.prefill_seconds)
            yield pb.GenerateResponse(computed=computed)
        for index, (output, sent, available) in enumerate(zip(state.outputs, self._sent, arrived, strict=True)):
            if available != sent:
                yield from self._output(index, output, sent, available)
        self._sent = arrived

    def _output(
        self, index: int, output: OutputState, sent: _Progress, available: _Progress
    ) -> Iterator[pb.GenerateResponse]:
        if available.tokens and not sent.tokens:  # The prompt's logprobs are whole once the first token has come.
            yield from _prompt_logprobs(index, output)
        yield from self._matrices(index, sent.tokens, available.tokens)
        texts = sent.texts
        for start, stop, version in _divide_tokens(output, sent.tokens, available.tokens):
            delta = pb.OutputDelta(index=index, token_ids=output.tokens[start:stop])
            if version:
                delta.weight_version = version
            if output.logprobs is not None:
                delta.logprobs.CopyFrom(to_message(output.logprobs.rows(start, stop)))
            # Text must not run ahead of its tokens. Each later token, and the finish, may have added one piece.
            later_tokens = available.tokens - stop
            last_text = max(texts, available.texts - later_tokens - 1) if later_tokens else available.texts
            delta.text, texts = "".join(output.texts[texts:last_text]), last_text
            if later_tokens:
                yield pb.GenerateResponse(delta=delta)
            else:
                yield from _last_deltas(delta, output, sent, available)

    def _matrices(self, index: int | None, first_row: int, stop_row: int | None) -> Iterator[pb.GenerateResponse]:
        """Rows of the logits and hidden states of output `index`, or of the prompt for None.

        No buffer is held across a yield, so that `abandon` can free the region of a stalled caller.
        """
        for matrix in self._matrices_wanted:
            offsets = self._page_offsets(matrix, index, first_row, stop_row)
            for start in offsets:
                data = self._copy(matrix, index, start, min(start + PAGE_BYTES, offsets.stop))
                chunk = pb.LogitsChunk(index=index, data=data)
                yield (
                    pb.GenerateResponse(logits=chunk)
                    if matrix == "logits"
                    else pb.GenerateResponse(hidden_states=chunk)
                )

    def _page_offsets(self, matrix: Matrix, index: int | None, first_row: int, stop_row: int | None) -> range:
        """Empty where the request did not ask for this matrix. With no `stop_row`, they go on to the last row."""
        if not (buffer := self._state.buffer(matrix, index)):
            return range(0)
        rows = buffer.max_rows if stop_row is None else stop_row
        return range(first_row * buffer.row_bytes, rows * buffer.row_bytes, PAGE_BYTES)

    def _copy(self, matrix: Matrix, index: int | None, start: int, stop: int) -> bytes:
        buffer = self._state.buffer(matrix, index)
        assert buffer
        return bytes(buffer.memory.view(stop)[start:].data)


def _divide_tokens(output: OutputState, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and weight version of each delta's tokens."""
    if first == stop:  # There is still one delta, for the text, results or finish that did arrive.
        yield stop, stop, 0
    runs = output.version_runs(first, stop) if output.version_changes else [(first, stop, 0)]
    for run_start, run_stop, version in runs:
        for start in range(run_start, run_stop, _ROWS_PER_MESSAGE):
            yield start, min(start + _ROWS_PER_MESSAGE, run_stop), version


def _prompt_logprobs(index: int, output: OutputState) -> Iterator[pb.GenerateResponse]:
    for start in range(0, len(output.prompt_logprobs or ()), _ROWS_PER_MESSAGE):
        assert output.prompt_logprobs is not None
        rows = to_message(output.prompt_logprobs.rows(start, start + _ROWS_PER_MESSAGE))
        yield pb.GenerateResponse(prompt_logprobs=pb.PromptLogprobs(index=index, rows=rows))


def _last_deltas(
    delta: pb.OutputDelta, output: OutputState, sent: _Progress, available: _Progress
) -> Iterator[pb.GenerateResponse]:
    """Adds the post-processor's results and the finish to `delta`, and spills into more deltas where it fills up."""
    for number in range(sent.results, available.results):
        if len(delta.postprocess_results) == _ROWS_PER_MESSAGE or delta.ByteSize() > PAGE_BYTES:
            yield pb.GenerateResponse(delta=delta)
            delta = pb.OutputDelta(index=delta.index)
        delta.postprocess_results.append(output.results[number])
        output.results[number] = _ALREADY_SENT
    if output.finish and available.finish:
        delta.finish.CopyFrom(output.finish)
    yield pb.GenerateResponse(delta=delta)


def _shape(buffer: LogitsBuffer | None) -> pb.LogitsShape | None:
    return pb.LogitsShape(max_rows=buffer.max_rows, columns=buffer.columns, dtype=buffer.dtype) if buffer else None

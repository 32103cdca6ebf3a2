"""An engine that does no model work, for measuring everything around one."""

from collections import OrderedDict
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.v1 import control_pb2
from tailrace_executor.engine import (
    EngineContext,
    EngineInfo,
    LogitsRows,
    LogprobRows,
    SequenceRequest,
    StepOutput,
    StepStats,
    logprob_rows,
)

NULL_ENGINE = f"{__name__}:NullEngine"
VOCAB_SIZE = 49152


class NullEngine:
    """Gives every running sequence one token a step: its prompt, over and over.

    A row of logits is filled with the token that it stands for. The model's name is not read.
    """

    def __init__(self, config: control_pb2.WorkerConfig, context: EngineContext) -> None:
        self.info = EngineInfo(vocab_size=VOCAB_SIZE, max_seq_len=config.max_seq_len or 1 << 20, max_num_tokens=1 << 20)
        self._max_batch_size = config.max_batch_size
        self._waiting: OrderedDict[int, SequenceRequest] = OrderedDict()
        # Each running sequence's remaining tokens, the next one last.
        self._scripts: dict[int, list[int]] = {}
        self._requests: dict[int, SequenceRequest] = {}
        self._with_extras: dict[int, SequenceRequest] = {}

    def add(self, request: SequenceRequest) -> None:
        self._waiting[request.id] = request

    def abort(self, sequence_id: int) -> None:
        for table in (self._waiting, self._scripts, self._requests, self._with_extras):
            table.pop(sequence_id, None)

    def step(self) -> StepOutput:
        output = StepOutput()
        for number in list(islice(self._waiting, self._max_batch_size - len(self._scripts))):
            self._start(self._waiting.pop(number), output)
        for number, request in self._with_extras.items():
            token = self._scripts[number][-1]
            if request.generation_logits:
                self.write_logits(request.generation_logits, [token])
            if request.logprobs is not None:
                output.logprobs[number] = _logprobs([token], request.logprobs)
        output.ids = list(self._scripts)
        output.tokens = list(map(list.pop, self._scripts.values()))
        if not all(self._scripts.values()):
            for number, token in zip(output.ids, output.tokens, strict=True):
                if not self._scripts[number]:
                    output.finished[number] = token if token in self._requests[number].end_token_ids else None
                    self.abort(number)
        output.stats = StepStats(
            active=len(self._scripts),
            queued=len(self._waiting),
            context_sequences=len(output.started),
            generation_sequences=len(output.ids) - len(output.started),
        )
        return output

    def write_logits(self, rows: LogitsRows, tokens: list[int]) -> None:
        values: NDArray[Any] = np.array(tokens, np.float16 if rows.dtype == "float16" else np.float32)
        if rows.dtype == "bfloat16":  # The upper half of a float32.
            values = values.view(np.uint16)[1::2]
        np.frombuffer(rows.next_rows(len(tokens)), values.dtype).reshape(len(tokens), -1).T[:] = values

    def _start(self, request: SequenceRequest, output: StepOutput) -> None:
        number, prompt, start = request.id, request.prompt, request.prompt_logits_start
        ends = [place + 1 for place, token in enumerate(prompt) if token in request.end_token_ids]
        length = min([request.max_tokens, *ends])
        self._scripts[number] = (prompt * (length // len(prompt) + 1))[length - 1 :: -1]
        self._requests[number] = request
        if request.generation_logits or request.logprobs is not None:
            self._with_extras[number] = request
        if request.context_logits:
            self.write_logits(request.context_logits, prompt[start:])
        if request.prompt_logprobs is not None:
            output.prompt_logprobs[number] = _logprobs(prompt[start + 1 :] + prompt[:1], request.prompt_logprobs)
        output.started.append(number)
        output.prefilled[number] = 0


def _logprobs(tokens: list[int], top: int) -> LogprobRows:
    """Each token is the likeliest, followed by the next ids."""
    places = np.array([0, *range(top)])
    return logprob_rows(np.add.outer(tokens, places) % VOCAB_SIZE, -1.0 - places, 1)

"""Calls the functions that users register as `post_processors`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer

from tailrace_executor.imports import import_object
from tailrace_executor.postproc.detokenizer import Vocabulary
from tailrace_executor.postproc.token_texts import TokenDecoder
from tailrace_rpc.errors import LoadError
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.logprobs import LogprobTable
from tailrace_rpc.postproc import PostprocOutput, PostprocState
from tailrace_rpc.v1.inference_pb2 import Finish, PostprocResult
from tailrace_rpc.wire import FINISH_REASONS, pack_result, stop_reason


class Toolkit:
    """The tokenizer and the users' functions, loaded in the process that does the postprocessing."""

    def __init__(self, tokenizer: Tokenizer | None, references: Mapping[str, str]) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer) if tokenizer else None
        self.token_texts = TokenDecoder(tokenizer) if tokenizer else None
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, reference in references.items():
            self.functions[name] = import_object(f"post-processor {name!r}", reference)
            if not callable(self.functions[name]):
                raise LoadError(f"post-processor {name!r} is {reference}, which is not a function")


class CustomRequest:
    """Calls one request's function: for each token if it streams, and otherwise once for each finished output."""

    def __init__(self, job: TextJob, toolkit: Toolkit) -> None:
        self.name = job.custom.name
        self._function = toolkit.functions[self.name]
        self._tokenizer = toolkit.tokenizer
        self._args = json.loads(job.custom.args_json or "null")
        self._state = PostprocState(prompt_length=job.prompt_length, n=job.n, streaming=job.custom.streaming)
        self._outputs = [PostprocOutput(index=index) for index in range(job.n)]
        self.scores = [LogprobTable(job.top_logprobs) for _ in range(job.n)]
        if job.detokenize and toolkit.token_texts:
            for table in self.scores:
                table.texts = toolkit.token_texts

    def advance(self, index: int, tokens: list[int], text: str, finish: Finish | None) -> PostprocResult | None:
        """Adds to output `index`, and returns the function's result if a call is due. The function may raise."""
        output = self._outputs[index]
        output.token_ids += tokens
        output.token_ids_diff += tokens
        output.text += text
        output.text_diff += text
        if finish:
            output.finish_reason, output.stop_reason = FINISH_REASONS[finish.reason], stop_reason(finish)
        elif not self._state.streaming:
            return None
        if len(self.scores[index]):
            output.logprobs += self.scores[index].dicts(len(output.logprobs), len(output.token_ids))
        value = self._function(output, self._tokenizer, self._args, self._state)
        result = None if value is None else pack_result(value)
        self._state.first_call, output.text_diff, output.token_ids_diff = False, "", []
        if result and result.ByteSize() > PAGE_BYTES:
            raise ValueError(f"it returned {result.ByteSize()} bytes; the limit for one call is {PAGE_BYTES}")
        return result

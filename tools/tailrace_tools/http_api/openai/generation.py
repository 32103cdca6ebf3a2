"""What chat and completions share: running a request's prompts, and writing one response or a stream of chunks."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any

import orjson

from tailrace import CompletionOutput, RequestOutput, SamplingParams
from tailrace_tools.http_api.backend import Call, Worker
from tailrace_tools.http_api.errors import ApiError
from tailrace_tools.http_api.event_stream import Events, EventStream, event
from tailrace_tools.http_api.openai import logprobs
from tailrace_tools.http_api.openai.guides import guide_of
from tailrace_tools.http_api.openai.requests import GenerationRequest, SamplingFields
from tailrace_tools.http_api.openai.responses import Choice, Completion, Usage

MAX_PROMPT_LOGPROBS = 1 << 20  # In one response. Each takes some hundreds of bytes while it is written.
_GAP = secrets.token_hex(16)  # Marks the place of the text in an event that serves as a template.


def sampling_params(worker: Worker, body: GenerationRequest, **own: Any) -> SamplingParams:
    fields = {name: getattr(body, name) for name in SamplingFields.model_fields}
    fields["truncate_prompt_tokens"] = worker.tokens_to_keep(body.truncate_prompt_tokens)
    if body.best_of == 1:  # Some clients send this whatever their `n`.
        fields["best_of"] = None
    if body.length_penalty == 1 and not (body.use_beam_search or fields["best_of"]):
        fields["length_penalty"] = None
    return SamplingParams(guided_decoding=guide_of(body), **fields | own)


class ChoiceWriter:
    """Writes one output. Without a stream, its one step is the whole output. Subclasses add the text."""

    def __init__(
        self, worker: Worker, body: GenerationRequest, result: RequestOutput, output: CompletionOutput, index: int
    ) -> None:
        self.worker, self.result, self.output = worker, result, output
        self.is_first = True
        self._body, self._index = body, index
        self._has_ended = False

    @property
    def length(self) -> int:
        return self.output.length

    def step(self) -> Choice | None:
        """What the output has gained, or None if there is nothing to send."""
        output, body = self.output, self._body
        if self._has_ended or not (output.length or output.finish_reason):
            return None
        choice = self._empty_choice()
        if reason := output.finish_reason:
            self._has_ended, choice["finish_reason"], choice["stop_reason"] = True, reason, output.stop_reason
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids_diff
        if self.is_first and body.return_token_ids:
            choice["prompt_token_ids"] = self.result.prompt_token_ids
        if self.is_first and body.prompt_logprobs is not None:
            rows = logprobs.prompt_rows(output)
            choice["prompt_logprobs"] = logprobs.ranked(rows, body.prompt_logprobs, self.result.prompt_token_ids)
        has_news = self.fill(choice) or self._has_ended or self.is_first or choice.get("token_ids")
        self.is_first = False
        return choice if has_news else None

    def chunks(self) -> list[Choice]:
        """The step, as a stream sends it."""
        return [choice] if (choice := self.step()) else []

    def fill(self, choice: Choice) -> bool:
        """Adds the new text and logprobs, and says whether there were any."""
        raise NotImplementedError

    def with_text(self, text: str) -> Choice | None:
        """Builds the template for `_relay_text`: a step with only this text. None if steps can have more than text."""
        raise NotImplementedError

    def _empty_choice(self) -> Choice:
        return Choice(index=self._index, logprobs=None, finish_reason=None)


# Submits one prompt with the given further arguments of the SDK, and makes the writer of each of its outputs.
Submit = Callable[..., RequestOutput]
MakeWriter = Callable[[RequestOutput, CompletionOutput, int], ChoiceWriter]


class Generation:
    def __init__(
        self,
        call: Call,
        worker: Worker,
        body: GenerationRequest,
        params: SamplingParams,
        submits: Sequence[Submit],
        make_writer: MakeWriter,
        *,
        is_chat: bool,
    ) -> None:
        self._call, self._body, self._submits, self._make_writer = call, body, submits, make_writer
        self._adapter = worker.find_adapter(body.model)
        self._is_chat = is_chat
        self._logprobs_per_prompt_token = 0 if params.prompt_logprobs is None else body.n * (params.prompt_logprobs + 1)
        has_more = body.return_token_ids or body.stream_options.continuous_usage_stats
        self._has_only_text = len(submits) == body.n == 1 and not has_more
        self._writers: dict[RequestOutput, list[ChoiceWriter]] = {}
        self._prompt_tokens: dict[RequestOutput, int] = {}
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if is_chat else "text_completion"
        self._envelope = Completion(
            id=f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            object=kind,
            created=int(time.time()),
            model=body.model or worker.model_name,
            choices=[],
        )

    async def run(self) -> Completion | Events:
        if self._body.stream:
            return Events(self._stream)
        with self._running():
            waits = [asyncio.ensure_future(self._finish(result)) for result in self._writers]
            try:
                await asyncio.gather(*waits)  # The first failure ends the wait.
            finally:
                for wait in waits:
                    wait.cancel()
        # Logprobs can take seconds to write, during which other requests' streams must go on.
        return await asyncio.to_thread(self._whole)

    async def _finish(self, result: RequestOutput) -> None:
        await result.aresult()
        if self._logprobs_per_prompt_token:
            self._count_prompt_logprobs(result)

    def _count_prompt_logprobs(self, result: RequestOutput) -> None:
        """Raises if there are too many. A prompt's length is known only once the worker has answered."""
        self._prompt_tokens[result] = len(result.prompt_token_ids)
        if sum(self._prompt_tokens.values()) * self._logprobs_per_prompt_token > MAX_PROMPT_LOGPROBS:
            raise ApiError(
                413, f"the prompts' tokens times n times (logprobs + 1) are more than {MAX_PROMPT_LOGPROBS} logprobs"
            )

    def _whole(self) -> Completion:
        choices = (writer.step() for writers in self._writers.values() for writer in writers)
        whole = self._wrap([choice for choice in choices if choice]) | {"usage": self._usage()}
        _add_weight_version(whole, self._writers)
        return whole

    async def _stream(self, stream: EventStream) -> None:
        with self._running():
            async with _steps_of(list(self._writers)) as steps:
                async for result in steps:
                    writers = self._writers[result]
                    if self._logprobs_per_prompt_token and any(each.is_first for each in writers):
                        self._count_prompt_logprobs(result)
                        events = await asyncio.to_thread(self._events, writers)  # A first step has them all.
                    else:
                        events = self._events(writers)
                    if events:
                        await stream.write(events)
                        if self._has_only_text and not result.finished and (choice := writers[0].with_text(_GAP)):
                            # A speed-up for each token: waking a task resumes every coroutine on its stack, and a
                            # new task's stack is short.
                            await asyncio.create_task(_relay_text(result, self._event(choice, result), stream))
        usage = event(self._envelope | {"usage": self._usage()}) if self._body.stream_options.include_usage else b""
        await stream.write(usage + b"data: [DONE]\n\n")

    def _events(self, writers: list[ChoiceWriter]) -> bytes:
        return b"".join([self._event(choice, each.result) for each in writers for choice in each.chunks()])

    def _event(self, choice: Choice, result: RequestOutput) -> bytes:
        chunk, options = self._wrap([choice]), self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if choice["finish_reason"]:
            _add_weight_version(chunk, [result])
        return event(chunk)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """However the block ends, no prompt runs on."""
        body, with_adapters = self._body, self._call.backend.with_adapters
        try:
            for number, submit in enumerate(self._submits):
                result = submit(
                    lora_request=self._adapter,
                    cache_salt=body.cache_salt,
                    streaming=body.stream,
                    tenant=self._call.tenant,
                )
                self._writers[result] = [
                    self._make_writer(result, each, number * body.n + each.index) for each in result.outputs
                ]
                if self._adapter:
                    with_adapters[result] = self._adapter.lora_name
            yield
        finally:
            for result in self._writers:
                result.abort()
                with_adapters.pop(result, None)

    def _wrap(self, choices: list[Choice]) -> Completion:
        whole = self._envelope.copy()
        whole["choices"] = choices
        for choice in choices if self._is_chat else ():
            if "prompt_token_ids" in choice:
                whole["prompt_token_ids"] = choice.pop("prompt_token_ids")
            if "prompt_logprobs" in choice:
                whole["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return whole

    def _usage(self) -> Usage:
        for result in self._writers:
            if not self._prompt_tokens.get(result):
                self._prompt_tokens[result] = len(result.prompt_token_ids)
        prompt = sum(self._prompt_tokens.values())
        generated = sum(writer.length for writers in self._writers.values() for writer in writers)
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=generated,
            total_tokens=prompt + generated,
            prompt_tokens_details={"cached_tokens": sum(result.cached_tokens for result in self._writers)},
        )


def _add_weight_version(completion: Completion, results: Iterable[RequestOutput]) -> None:
    if versions := [version for result in results if (version := result.weight_version) is not None]:
        completion["weight_version"] = max(versions)


async def _relay_text(result: RequestOutput, template: bytes, stream: EventStream) -> None:
    """The usual stream, from its second chunk until just before its last. Only the text differs between those."""
    before, _, after = template.partition(orjson.dumps(_GAP))
    async for text in result.text_stream():
        await stream.write(before + orjson.dumps(text) + after)


@contextlib.asynccontextmanager
async def _steps_of(results: list[RequestOutput]) -> AsyncIterator[AsyncIterator[RequestOutput]]:
    """Gives the steps of all the results, as they come."""
    if len(results) == 1:
        yield aiter(results[0])
        return
    arrived: asyncio.Queue[asyncio.Future[RequestOutput | None]] = asyncio.Queue()
    waits: dict[RequestOutput, asyncio.Future[RequestOutput | None]] = {}

    def wait_for_step(result: RequestOutput) -> None:
        waits[result] = asyncio.ensure_future(anext(result, None))
        waits[result].add_done_callback(arrived.put_nowait)

    async def merged() -> AsyncGenerator[RequestOutput, None]:
        unfinished = len(results)
        while unfinished:
            if result := (await arrived.get()).result():
                yield result
                wait_for_step(result)  # Only now, since the next step replaces this one.
            else:
                unfinished -= 1

    for result in results:
        wait_for_step(result)
    try:
        async with contextlib.aclosing(merged()) as steps:
            yield steps
    finally:
        for wait in waits.values():
            if not wait.cancel() and not wait.cancelled():
                wait.exception()  # Otherwise asyncio logs it, though the caller has been told of the first.

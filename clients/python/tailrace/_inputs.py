"""Builds GenerateRequest messages from the prompts and options that a caller passes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NamedTuple, TypeVar

from tailrace._params import (
    DisaggregatedParams,
    LoRARequest,
    PostprocParams,
    adapter_path,
    write_disaggregated_params,
    write_sampling_params,
)
from tailrace._request_parts.processors import Processors, processors_of
from tailrace._request_parts.shapes import is_conversation, misplaced_conversation, misplaced_prompt
from tailrace.inputs._writing import MEDIA_KEYS, images_of_prompt, write_images, write_parts
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import Chat, GenerateRequest
from tailrace_rpc.wire import check_request_size

_EXHAUSTED = object()
T = TypeVar("T")
Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    add_generation_prompt: bool
    template_kwargs: Mapping[str, Any] | None
    tools: Tools | None = None
    processor_kwargs: Mapping[str, Any] | None = None


def split_inputs(inputs: Any) -> tuple[list[Any], bool]:
    """Returns the list of prompts, and whether the caller passed one prompt rather than a list of them."""
    if hasattr(inputs, "tolist"):  # An array or a tensor.
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], True
    rows = list(inputs)
    if rows and isinstance(rows[0], Number):  # One prompt, as token ids.
        return [rows], True
    return rows, False


def with_conversations(rows: Iterable[Any], settings: Conversation) -> Iterator[Any]:
    """Yields the rows, with each list of chat messages as a `Conversation` that has the same settings."""
    for row in rows:
        yield replace(settings, messages=row) if is_conversation(row) else row


class Options(NamedTuple):
    """The per-request arguments of `generate`. Each is one value for all inputs, or has one entry for each input."""

    sampling_params: Any = None
    lora_request: Any = None
    disaggregated_params: Any = None
    cache_salt: Any = None
    postproc_params: Any = None
    tenant: Any = None
    batched_processor: Any = None  # The LLM's, for all inputs.

    @property
    def processors(self) -> Processors | None:
        """For one input, whose request has been built."""
        if (params := self.sampling_params) is None:
            return None
        return processors_of(params.logits_processor, params.apply_batched_logits_processor, self.batched_processor)

    def check_rows(self, count: int) -> None:
        for name, value in self._asdict().items():
            if isinstance(value, list | tuple) and len(value) != count:
                raise ValueError(f"{name} has {len(value)} entries for {count} inputs")

    def with_rows(self, prompts: Iterable[Any]) -> Iterator[tuple[Any, "Options"]]:
        """Pairs each prompt with the options that apply to it."""
        per_row = {name: iter(value) for name, value in self._asdict().items() if _is_per_row(value)}
        for row, prompt in enumerate(prompts):
            overrides = {name: next(values, _EXHAUSTED) for name, values in per_row.items()}
            for name, value in overrides.items():
                if value is _EXHAUSTED:
                    raise ValueError(f"{name} has only {row} entries, and there are more inputs")
            yield prompt, (self._replace(**overrides) if overrides else self)


def _is_per_row(value: Any) -> bool:
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes | Mapping) or callable(value))


def _checked(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"it must be a tailrace.{kind.__name__}")
    return value


def build_request(prompt: Any, options: Options, streaming: bool) -> GenerateRequest:
    request = GenerateRequest()
    if options.sampling_params is not None:
        write_sampling_params(options.sampling_params, request.sampling_params)
    field = "postproc_params"  # The argument that is being written, for the error message.
    try:
        if options.postproc_params is not None:
            postproc = _checked(options.postproc_params, PostprocParams)
            request.postproc_params.args_json = json.dumps(postproc.args)
            request.postproc_params.name = postproc.name
            request.postproc_params.streaming = streaming
        field = "lora_request"
        if options.lora_request is not None:
            lora = _checked(options.lora_request, LoRARequest)
            path = adapter_path(lora.lora_path)
            request.lora_request.lora_name = lora.lora_name
            request.lora_request.lora_int_id = lora.lora_int_id
            request.lora_request.lora_path = path
        field = "disaggregated_params"
        if options.disaggregated_params is not None:
            disaggregated = _checked(options.disaggregated_params, DisaggregatedParams)
            write_disaggregated_params(disaggregated, request.disaggregated_params)
        field = "cache_salt"
        if options.cache_salt is not None:
            if not options.cache_salt:
                raise ValueError("it is empty, and would keep nothing apart")
            request.cache_salt = options.cache_salt
        field = "tenant"
        if options.tenant is not None:
            request.tenant = options.tenant
        field = "tools"
        if isinstance(prompt, Conversation) and prompt.tools:
            request.chat.tools_json = json.dumps([_describe_tool(tool) for tool in prompt.tools])
        field, value = _classify(prompt)
        if field == "prompt":
            request.prompt = value
        elif field == "messages":
            write_images(_write_chat(value, request.chat), value.processor_kwargs, request)
        else:
            request.prompt_token_ids.SetInParent()
            request.prompt_token_ids.ids.extend(value.tolist() if hasattr(value, "tolist") else value)
    except (TypeError, ValueError, OverflowError) as error:
        advice = None
        if field == "messages":
            advice = misplaced_conversation(prompt.messages)
        elif field in ("prompt", "prompt_token_ids"):
            advice = misplaced_prompt(prompt)
        raise RequestError(advice or f"{field} is not valid: {error}") from None
    if isinstance(prompt, Mapping):
        write_images(images_of_prompt(prompt), prompt.get("mm_processor_kwargs"), request)
    check_request_size(request)
    return request


def _classify(prompt: Any) -> tuple[str, Any]:
    """Returns the prompt's kind ("prompt", "messages" or "prompt_token_ids") and its value."""
    if isinstance(prompt, str):
        return "prompt", prompt
    if isinstance(prompt, Conversation):
        return "messages", prompt
    if isinstance(prompt, Mapping):
        given = [(name, value) for name, value in prompt.items() if value is not None and name not in MEDIA_KEYS]
        if len(given) != 1 or given[0][0] not in ("prompt", "prompt_token_ids"):
            problem = f"an input dict takes either prompt or prompt_token_ids; this has {list(prompt)}"
            raise RequestError(misplaced_prompt(prompt) or problem)
        return given[0]
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        problem = f"a prompt is a string, a list of token ids or a dict, not {type(prompt).__name__}"
        raise RequestError(misplaced_prompt(prompt) or problem)
    return "prompt_token_ids", prompt


def _describe_tool(tool: Any) -> Mapping[str, Any]:
    if callable(tool):
        from transformers.utils import chat_template_utils as utils

        try:
            tool = utils.get_json_schema(tool)
        except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
            raise ValueError(error) from None
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(
            f'each must be a function, or {{"type": "function", "function": {{"name": ...}}}}, not {tool!r:.60}'
        )
    return dict(tool)


def _write_chat(conversation: Conversation, chat: Chat) -> list[Any]:
    """Returns the conversation's images."""
    images = []
    chat.add_generation_prompt = conversation.add_generation_prompt
    if conversation.template_kwargs:
        chat.template_kwargs_json = json.dumps(dict(conversation.template_kwargs))
    for message in conversation.messages:
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f"each must be a dict with a role and content, not {message!r:.60}")
        extra = {name: value for name, value in message.items() if name not in ("role", "content")}
        content = message.get("content")
        if content is None and not extra:
            raise ValueError(f"the {message['role']} message has no content")
        written = chat.messages.add(role=message["role"], extra_json=json.dumps(extra) if extra else "")
        if isinstance(content, list):
            images += write_parts(content, written)
        elif content is not None:
            written.content = content
    return images

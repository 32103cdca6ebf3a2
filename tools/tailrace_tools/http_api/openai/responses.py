"""The bodies of responses. They are plain dicts, which these types describe for mypy and for the OpenAPI document."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str | None


class Message(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str  # Clients differ in which of these two they read.
    reasoning_content: str
    tool_calls: list[dict[str, Any]]


class Choice(TypedDict):
    """A completion's has `text`. A chat's has `message`, or `delta` in a stream."""

    index: int
    text: NotRequired[str]
    message: NotRequired[Message]
    delta: NotRequired[Message]
    logprobs: ChatLogprobs | CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[dict[str, RankedLogprob] | None]]


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Completion(TypedDict):
    """A whole response, or a stream's chunk. A chat has the last two here, and not in each choice, as in vLLM."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]
    weight_version: NotRequired[int]  # In a stream, only a chunk with a finish_reason has it.
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[dict[str, RankedLogprob] | None]]


class Model(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    parent: str | None  # An adapter's base model.
    max_model_len: int


class Models(TypedDict):
    object: str
    data: list[Model]


class Tokenized(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(TypedDict):
    prompt: str


class Rendered(TypedDict):
    token_ids: list[int]

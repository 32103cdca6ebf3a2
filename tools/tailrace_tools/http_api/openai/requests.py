"""The bodies of requests. Shapes and sizes are checked here: the worker checks ranges, as it does for every client."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tailrace_rpc.limits import MAX_LOGPROBS
from tailrace_tools.http_api.errors import ApiError

# A body is read on the event loop, where every other request waits for it.
MAX_PROMPTS = 2048
MAX_CHOICES = 8192  # Prompts times `n`, or times `best_of`.
MAX_ITEMS = 16384  # Of `messages`, `logit_bias` and `choice`.
MAX_PARTS = 1024  # Of `tools`, and of one message's `content` and `tool_calls`.

# Fields that cannot change a result. They are accepted, and not used.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "include_obfuscation", "spaces_between_special_tokens"),
}
# Fields for features that Tailrace lacks, with the values that ask for nothing. Any other value is refused.
_LACKING: dict[str, list[Any]] = {
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "priority": [0],
    "echo": [False],  # Only a completion has it.
    "return_token_strs": [False],
    **{name: [] for name in ("functions", "function_call", "audio", "web_search_options", "chat_template")},
}


def _expecting(expected: str) -> WrapValidator:
    """For a union, about which pydantic would give one error for each alternative."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it must be {expected}") from None

    return WrapValidator(validate)


def _few_entries(given: Any) -> Any:
    """pydantic would count a dict's entries only after it has read them all."""
    if isinstance(given, dict) and len(given) > MAX_ITEMS:
        raise ValueError(f"it may have at most {MAX_ITEMS} entries")
    return given


_QUICK = Field(fail_fast=True)  # Otherwise a list of a million wrong items gives a million errors.
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]], _QUICK]  # orjson writes no larger ones.
Parts = Annotated[list[dict[str, Any]], _QUICK, Field(max_length=MAX_PARTS)]
Texts = Annotated[list[str], _QUICK]
Prompts = Annotated[
    str | TokenIds | Texts | Annotated[list[TokenIds], _QUICK], _expecting("a text, token ids, or a list of either")
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, given: Any) -> Any:
        """A null means the default, as at OpenAI."""
        if not isinstance(given, dict):
            return given
        known, kept = {field.alias or name for name, field in cls.model_fields.items()}, {}
        for name, value in given.items():
            if value is None or name in _HARMLESS:
                continue
            if name in known:
                kept[name] = value
            elif name not in _LACKING:
                raise PydanticCustomError("unknown_field", "unknown field", {"name": name})
            elif value not in _LACKING[name]:
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        return kept

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """pydantic's parser refuses JSON that is nested more than 200 deep."""
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as failure:
            error = failure.errors(include_input=False)[0]
        is_unknown = error["type"] == "unknown_field"
        place = (*error["loc"], error["ctx"]["name"]) if is_unknown else error["loc"]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:200]
        if is_unknown:
            raise ApiError(400, f"{param} is not a field that this server knows", param, "unknown_parameter")
        raise ApiError(400, f"{param or 'the body'}: {error['msg'].removeprefix('Value error, ')}", param or None)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        default=False, description="With include_usage, every chunk has the usage so far."
    )


class SamplingFields(Body):
    """These have the same names and meanings in `SamplingParams`."""

    n: int = 1
    temperature: float = 1.0
    top_p: float | None = None
    seed: int | None = None
    stop: Annotated[str | Texts, _expecting("a text or a list of texts")] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_entries)] | None = None
    best_of: int | None = None
    # The rest are not OpenAI's.
    use_beam_search: bool = False
    length_penalty: float = Field(default=1.0, description="1 ranks beams and best_of's outputs by logprob per token.")
    early_stopping: Annotated[bool | int | Literal["never"], _expecting("true, false or never")] | None = None
    allowed_token_ids: TokenIds | None = None
    bad: Texts | None = Field(default=None, alias="bad_words")
    no_repeat_ngram_size: int | None = None
    logprobs_mode: str = "raw"
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    stop_token_ids: TokenIds | None = None
    bad_token_ids: TokenIds | None = None
    end_id: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True


class ResponseFormat(BaseModel):
    """A `structural_tag` has that guide's own keys too."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] = {}


class StructuredOutputs(Body):
    """vLLM's form of `GuidedDecodingParams`. It has one of these."""

    schema_: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    structural_tag: Any = None
    choice: Annotated[Texts, Field(max_length=MAX_ITEMS)] | None = None


class GenerationRequest(SamplingFields):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    model: str | None = Field(default=None, description="The served model, which is the default, or an adapter's name.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(default=False, description='In logprobs, write a token as "token_id:123".')


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False


class Message(BaseModel):
    """Any further keys, such as `tool_call_id` and `reasoning_content`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: Annotated[str | Parts, _expecting(f"a text or a list of at most {MAX_PARTS} parts")] | None = None
    tool_calls: Parts | None = None


Messages = Annotated[list[Message], _QUICK, Field(min_length=1, max_length=MAX_ITEMS)]


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class NamedTool(Tool):
    """A `tool_choice` that forces one call."""


class ChatFields(Body):
    """What goes to the chat template and the image processor, besides the messages."""

    tools: Annotated[list[Tool], _QUICK, Field(max_length=MAX_PARTS)] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool, _expecting("auto, none, required or a function")
    ] = "auto"
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = Field(
        default=None, description="By default, true unless continue_final_message is."
    )
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = Field(default={}, description="Options for the model's image processor.")


class ChatRequest(GenerationRequest, ChatFields):
    messages: Messages
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool = True


class TokenizeRequest(ChatFields):
    """It has either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds

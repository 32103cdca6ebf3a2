"""Works out how a model writes reasoning and tool calls, as a response template for transformers' parser.

Few tokenizers come with such a template. For the rest, the chat template shows which convention the model follows.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import ChatFormat

_NAME_AND_ARGUMENTS = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class CallForm(NamedTuple):
    """How to write a call, for the grammar that enforces one. Its arguments, as JSON, go between `begin` and `end`."""

    trigger: str  # What tells a call from the text before it. Empty if a call is the whole reply.
    begin: str  # %s stands for the tool's name.
    end: str
    separator: str | None  # Between two calls. None if a grammar is to allow only one.


class _Convention(NamedTuple):
    sign: str  # A pattern that a chat template with this convention contains.
    field: dict[str, Any]  # The response template's `tool_calls`.
    form: CallForm | None = None


# By vLLM's name where it has one. The first whose sign is found applies.
TOOL_CALL_PARSERS = {
    # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    "qwen3_xml": _Convention(
        r"<function=.*<parameter=",
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAME_AND_ARGUMENTS,
        },
    ),
    # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    "hermes": _Convention(
        "<tool_call>",
        {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        CallForm("<tool_call>", '<tool_call>\n{"name": "%s", "arguments": ', "}\n</tool_call>", "\n"),
    ),
    # [TOOL_CALLS]f[ARGS]{"x": 1}
    "mistral_args": _Convention(
        r"\[TOOL_CALLS\].*\[ARGS\]",
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAME_AND_ARGUMENTS,
        },
        CallForm("[TOOL_CALLS]", "[TOOL_CALLS]%s[ARGS]", "", ""),
    ),
    # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    "mistral": _Convention(
        r"\[TOOL_CALLS\]",
        {"open": "[TOOL_CALLS]", "content": "json"},
        CallForm("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "%s", "arguments": ', "}]", None),
    ),
    # {"name": "f", "parameters": {"x": 1}}, as the whole reply
    "llama3_json": _Convention(
        r"<\|start_header_id\|>.*ipython",
        {"open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?(?=\{)", "content": "json"},
        CallForm("", '{"name": "%s", "parameters": ', "}", None),
    ),
}
_THINKING_MARKERS = ("<think>", "</think>")
_THINKING = {"open_pattern": r"\A\s*<think>", "close": "</think>"}  # Later in a reply, <think> is only text.
# Reasoning that a prompt leaves unfinished. It opens at the start of a line or after a tag, and no tag follows that
# could end it or its turn.
_UNFINISHED_REASONING = r"(?<![^\n>\]])<think>(?:(?!<[^\s=]|\[/INST\]).)*\Z"
# The reply starts where the prompt ends, unless the prompt has opened its reasoning for it.
_START_OF_REPLY = rf"\A(?:.*(?=<think>\s*\Z|{_UNFINISHED_REASONING})|.*)"


def describe_chat_format(
    chat_template: str, own: dict[str, Any] | None, special_tokens: Iterable[str], parser: str
) -> ChatFormat:
    """`own` is the tokenizer's response template, and `parser` the `tool_call_parser` that was asked for, if any."""
    template = own if own and not parser else _make_template(chat_template, parser)
    fields = template["fields"].values() if template else ()
    delimiters = repr([value for field in fields for key, value in field.items() if key.startswith(("open", "close"))])
    # Undoing the escapes of a pattern leaves its tokens as they are written.
    delimiters = delimiters.replace("\\", "")
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", chat_template, re.DOTALL))
    return ChatFormat(
        response_template_json=json.dumps(template) if template else "",
        uses_special_tokens=any(token in delimiters for token in special_tokens),
        takes_tools=bool(re.search(r"\btools\b", code)),
        takes_reasoning_effort="reasoning_effort" in code,
    )


def check_parser(name: str) -> None:
    if name and name not in TOOL_CALL_PARSERS:
        raise LoadError(f"tool_call_parser must be one of {', '.join(TOOL_CALL_PARSERS)}, not {name!r}")


def find_parser(chat_template: str) -> str:
    """Empty if the chat template shows none of the conventions."""
    return next(
        (name for name, each in TOOL_CALL_PARSERS.items() if re.search(each.sign, chat_template, re.DOTALL)), ""
    )


def needs_parts(chat_template: str) -> bool:
    """Whether the template loops over a message's content without testing for a string, and so would drop text."""
    loops = re.search(r"""\bfor\s+\w+\s+in\s+\w+(\[['"]content['"]\]|\.content\b)""", chat_template)
    return bool(loops) and not re.search(r"\bis\s+(not\s+)?string\b", chat_template)


def reasoning_markers(chat_format: ChatFormat) -> list[str]:
    """The texts that open and close a model's reasoning. Empty unless its response template has one of each."""
    fields = json.loads(chat_format.response_template_json or "{}").get("fields", {})
    field = fields.get("thinking") or fields.get("reasoning") or fields.get("reasoning_content") or {}
    markers: Any = _THINKING_MARKERS if field == _THINKING else (field.get("open"), field.get("close"))
    return [each.strip() for each in markers] if all(isinstance(each, str) for each in markers) else []


def _make_template(chat_template: str, parser: str) -> dict[str, Any] | None:
    fields: dict[str, Any] = {"thinking": _THINKING} if "think>" in chat_template else {}
    if name := parser or find_parser(chat_template):
        fields["tool_calls"] = TOOL_CALL_PARSERS[name].field | {"repeats": True}
    return {"start_anchor_pattern": _START_OF_REPLY, "fields": fields | {"content": {}}} if fields else None

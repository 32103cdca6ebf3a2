"""`CompletionOutput`: the caller's view of one output's state in the ledger."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tailrace._params import DisaggregatedParams
from tailrace._result_parts.copies import output_to_pickle, shallow_copy
from tailrace._result_parts.json_data import json_bytes, json_logits, json_logprobs, json_number, json_tensors
from tailrace._result_parts.reply import Reply, join_pieces
from tailrace._result_parts.tensors import LogprobTensors, logits_tensor, logprob_tensors
from tailrace_rpc.datapath.ledger import LogitsBuffer, OutputState
from tailrace_rpc.logprobs import Logprob
from tailrace_rpc.sampling_options import HIDDEN_STATES
from tailrace_rpc.v1.inference_pb2 import Finish
from tailrace_rpc.wire import FINISH_REASONS, stop_reason, unpack_result

if TYPE_CHECKING:
    import torch


class Progress(NamedTuple):
    """The lengths of an `OutputState`'s lists at some moment, and its finish if it had ended by then."""

    tokens: int
    texts: int
    results: int
    finish: Finish | None


START = Progress(0, 0, 0, None)


class CompletionOutput:
    """One of a request's `n` outputs.

    While you iterate over the `RequestOutput`, each property that ends in `_diff` holds what the
    latest step added. Logits and logprobs are the model's own, before temperature and penalties.
    """

    _is_copy = False  # True after pickling or deep copying.
    _hidden_size = 0  # A pickle from an earlier release has none.
    _reply: Reply | None = None  # None if the text is all content.

    def __init__(self, index: int, output: OutputState, vocab_size: int, hidden_size: int = 0) -> None:
        self.index = index
        self._output = output
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._frozen: Progress | None = None  # What the current step of an iteration shows.
        self._before = START  # Where the `_diff` properties start.
        self._split: DisaggregatedParams | None = None  # Cached, because callers change its `request_type` in place.

    @property
    def text(self) -> str:
        """The generated text so far, without the prompt."""
        return "".join(self._output.texts[: self._shown.texts])

    @property
    def text_diff(self) -> str:
        return "".join(self._output.texts[self._before.texts : self._shown.texts])

    @property
    def message(self) -> dict[str, Any]:
        """The text so far as a chat message, which can be appended to the conversation.

        It has `role` and `content`. If the model wrote them, it also has `reasoning_content`, and `tool_calls` as a
        list of `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`.
        """
        return {"role": "assistant", "content": ""} | self._message_since(START)

    @property
    def message_diff(self) -> dict[str, Any]:
        """It has only the keys that have grown. A tool call comes whole, in one step."""
        return self._message_since(self._before)

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens so far, without the prompt."""
        return self._output.tokens[: self.length]

    @property
    def token_ids_diff(self) -> list[int]:
        return self._output.tokens[self._before.tokens : self.length]

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return self._shown.tokens

    @property
    def weight_versions(self) -> list[int]:
        """For each generated token, the version of the weights that made it. The loaded weights are version 0."""
        return [
            version for start, stop, version in self._output.version_runs(0, self.length) for _ in range(start, stop)
        ]

    @property
    def finish_reason(self) -> str | None:
        """Why the output ended: "stop", "length", "cancelled", or "not_finished" for a context-only request.

        None until the output ends, and after a failure.
        """
        finish = self._shown.finish
        return FINISH_REASONS[finish.reason] if finish else None

    @property
    def stop_reason(self) -> int | str | None:
        """The entry of `stop` or `stop_token_ids` that ended the output."""
        return stop_reason(self._shown.finish)

    @property
    def disaggregated_params(self) -> DisaggregatedParams | None:
        """After a context-only request, the ticket to pass to the generation-only request. Otherwise None."""
        if self._split is None and (finish := self._shown.finish) and finish.ticket:
            self._split = DisaggregatedParams("context_only", finish.ticket)
        return self._split

    @property
    def postprocess_result(self) -> Any:
        """What the request's custom post-processor last returned.

        During an iteration, it is None in a step that brought no new result for this output.
        """
        count = self._shown.results
        is_new = count > (self._before.results if self._frozen else 0)
        return unpack_result(self._output.results[count - 1]) if is_new else None

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        """For each generated token, a dict by token id of that token and the likeliest ones. None unless asked for."""
        table = self._output.logprobs
        return None if table is None else table.dicts(0, self.length)

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]] | None:
        table = self._output.logprobs
        return None if table is None else table.dicts(self._before.tokens, self.length)

    @property
    def logprob_tensors(self) -> LogprobTensors | None:
        """`logprobs` as tensors, which take far less memory than dicts."""
        table = self._output.logprobs
        return None if table is None else logprob_tensors(table.rows(0, self.length))

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob]] | None:
        """Like `logprobs`, for the prompt. None unless asked for, and empty until the first token has arrived.

        Entry i scores prompt token `prompt_logits_start` + i + 1. The last entry scores the first generated token.
        """
        table = self._output.prompt_logprobs
        return None if table is None else table.dicts(0, len(table) if self.length else 0)

    @property
    def prompt_logprob_tensors(self) -> LogprobTensors | None:
        """`prompt_logprobs` as tensors, which take far less memory than dicts."""
        table = self._output.prompt_logprobs
        return None if table is None else logprob_tensors(table.rows(0, len(table) if self.length else 0))

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of the generated tokens' logprobs. None unless `logprobs` was asked for."""
        table = self._output.logprobs
        return None if table is None else table.total(self.length)

    @property
    def generation_logits(self) -> "torch.Tensor | None":
        """The logits from which each token was chosen, as [tokens, vocabulary]. None unless asked for.

        You may keep the tensor, even after `shutdown()`, and write to it.
        """
        return self._rows_of_tokens(self._output.logits, self._vocab_size, self._output.logits_dtype)

    @property
    def additional_generation_outputs(self) -> "dict[str, torch.Tensor] | None":
        """Under "hidden_states", the output head's input for each token, as [tokens, hidden size].

        The rows go with those of `generation_logits`. None without `additional_model_outputs`.
        """
        rows = self._rows_of_tokens(self._output.hidden_states, self._hidden_size, self._output.hidden_dtype)
        return None if rows is None else {HIDDEN_STATES: rows}

    @property
    def additional_context_outputs(self) -> "dict[str, torch.Tensor] | None":
        """The same for the prompt, row for row with `RequestOutput.context_logits`. All outputs share the tensor.

        None unless asked for, and until the whole prompt has been computed.
        """
        buffer = self._output.context_hidden_states
        return None if buffer is None else {HIDDEN_STATES: logits_tensor(buffer, buffer.max_rows)}

    def to_dict(self, *, logits: bool = False) -> dict[str, Any]:
        """The output so far, as data that JSON can hold. See `RequestOutput.to_dict`."""
        split, custom, total = self.disaggregated_params, self.postprocess_result, self.cumulative_logprob
        ticket = split and {"request_type": split.request_type, "opaque_state": json_bytes(split.opaque_state)}
        data: dict[str, Any] = {
            "index": self.index,
            "text": self.text,
            "token_ids": self.token_ids,
            "weight_versions": self.weight_versions,
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
            "cumulative_logprob": None if total is None else json_number(total),
            "logprobs": json_logprobs(self.logprobs),
            "prompt_logprobs": json_logprobs(self.prompt_logprobs),
            "disaggregated_params": ticket,
            "postprocess_result": json_bytes(custom),
        }
        if logits:
            data["generation_logits"] = json_logits(self.generation_logits)
            data["additional_context_outputs"] = json_tensors(self.additional_context_outputs)
            data["additional_generation_outputs"] = json_tensors(self.additional_generation_outputs)
        return data

    def __getstate__(self) -> dict[str, Any]:
        if not (self._is_copy or self._shown.finish):
            raise TypeError(
                f"output {self.index} cannot be pickled or deep-copied, because it has not finished; "
                "wait for its request with result() or await, or take to_dict() for what it has so far"
            )
        return vars(self._to_pickle())

    def __copy__(self) -> Self:
        return shallow_copy(self)

    def _to_pickle(self) -> Self:
        """This output without its ties to the ledger."""
        plain = shallow_copy(self)
        plain._output, plain._is_copy = output_to_pickle(self._output), True
        return plain

    def __repr__(self) -> str:
        shown = f"text={self.text!r}, token_ids={self.token_ids}, finish_reason={self.finish_reason!r}"
        return f"CompletionOutput(index={self.index}, {shown})"

    def _rows_of_tokens(self, buffer: LogitsBuffer | None, columns: int, dtype: str) -> "torch.Tensor | None":
        """`dtype` is empty if the request did not ask for this matrix."""
        if buffer:
            return logits_tensor(buffer, self.length)
        if not dtype:
            return None
        import torch

        # There is no buffer, because the worker has not accepted the request.
        return torch.empty(0, columns, dtype=getattr(torch, dtype))

    def _message_since(self, before: Progress) -> dict[str, Any]:
        shown = self._shown
        if self._reply:
            return join_pieces(self._reply.pieces(before.texts, shown.texts, bool(shown.finish and not before.finish)))
        text = "".join(self._output.texts[before.texts : shown.texts])
        return {"content": text} if text else {}

    @property
    def _shown(self) -> Progress:
        return self._frozen or self._latest

    @property
    def _latest(self) -> Progress:
        output = self._output
        return Progress(len(output.tokens), len(output.texts), len(output.results), output.finish)

"""Converts the parts of a result that JSON cannot hold as they are."""

import base64
import math
from typing import TYPE_CHECKING, Any

from tailrace_rpc.errors import RequestError, TailraceError
from tailrace_rpc.logprobs import Logprob

if TYPE_CHECKING:
    import torch


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def json_bytes(value: Any) -> Any:
    """Encodes `value` if it is bytes, and otherwise returns it as it is."""
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value


def json_logprobs(positions: list[dict[int, Logprob]] | None) -> list[list[dict[str, Any]]] | None:
    """A list for each position, since the keys of a JSON object cannot be token ids."""
    if positions is None:
        return None
    return [[_json_logprob(token, each) for token, each in position.items()] for position in positions]


def json_logits(logits: "torch.Tensor | None") -> list[list[float | None]] | None:
    if logits is None:
        return None
    rows: list[list[Any]] = logits.tolist()
    return rows if logits.isfinite().all() else [list(map(json_number, row)) for row in rows]


def json_tensors(tensors: "dict[str, torch.Tensor] | None") -> dict[str, Any] | None:
    return None if tensors is None else {name: json_logits(tensor) for name, tensor in tensors.items()}


def json_error(error: TailraceError) -> dict[str, str | None]:
    code = error.code.name if isinstance(error, RequestError) else None
    return {"type": type(error).__name__, "code": code, "message": str(error)}


def _json_logprob(token: int, each: Logprob) -> dict[str, Any]:
    logprob = json_number(each.logprob)
    return {"token_id": token, "logprob": logprob, "rank": each.rank, "decoded_token": each.decoded_token}

"""A ticket is a signed claim on a lease: where the blocks are, for which prompt, and of which model and layout."""

import hashlib
import hmac
import time
from array import array
from collections.abc import Sequence

from grpc import StatusCode

from tailrace_executor.worker.loader import LoadedModel
from tailrace_rpc.auth.keys import Key, hkdf
from tailrace_rpc.auth.signing import CALL_WINDOW_SECONDS
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket

_MAC_BYTES = 32


def _digest(prompt: Sequence[int]) -> bytes:
    return hashlib.sha256(array("i", prompt)).digest()


class Tickets:
    def __init__(self, key: Key, loaded: LoadedModel) -> None:
        self._key = hkdf(key.derive(["admin"]).signing_key(), "tailrace/v1/ticket")
        self._model = loaded.config.model
        info = loaded.engine.info
        # Both workers must agree on these. The first to differ is named in the error, so the model comes last:
        # its fingerprint also changes with the precision.
        self._terms = {
            "transfer_backend": loaded.config.transfer_backend,
            "engine": loaded.config.engine,
            "dtype": info.dtype,
            "quantization": info.quantization or "none",
            "KV cache dtype": info.kv_cache_dtype or info.dtype,
            "tokens_per_block": str(info.tokens_per_block),
            "model": info.fingerprint,
        }

    def set_fingerprint(self, fingerprint: str) -> None:
        """After a weight update. Tickets for the old weights are refused from then on."""
        self._terms["model"] = fingerprint

    def sign(self, ticket: Ticket, prompt: Sequence[int]) -> bytes:
        ticket.MergeFrom(Ticket(prompt_digest=_digest(prompt), terms=self._terms, model=self._model))
        body = ticket.SerializeToString()
        return body + hmac.digest(self._key, body, "sha256")

    def verify(self, signed: bytes) -> Ticket:
        body, mac = signed[:-_MAC_BYTES], signed[-_MAC_BYTES:]
        if not hmac.compare_digest(mac, hmac.digest(self._key, body, "sha256")):
            raise RequestError("the ticket is altered, or from a worker with another key: give both the same key_file")
        return Ticket.FromString(body)

    def accept(self, signed: bytes, prompt: Sequence[int]) -> Ticket:
        """Verifies a ticket, and checks that this worker can generate from its blocks."""
        ticket = self.verify(signed)
        self.check_terms(ticket)
        if ticket.prompt_digest != _digest(prompt):
            raise RequestError("the ticket is for another prompt")
        # Clocks differ, so only a ticket that is long expired is refused here. The context worker refuses the rest.
        if time.time() > ticket.expiry + CALL_WINDOW_SECONDS:
            raise RequestError("the ticket has expired", StatusCode.FAILED_PRECONDITION)
        return ticket

    def check_terms(self, ticket: Ticket) -> None:
        # An older worker leaves out the terms that it had no choice in.
        terms = {"quantization": "none", "KV cache dtype": ticket.terms.get("dtype"), **ticket.terms}
        for name, ours in self._terms.items():
            if (theirs := terms.get(name)) != ours:
                if name == "model":
                    theirs, ours = f"{ticket.model!r} ({theirs})", f"{self._model!r} ({ours})"
                cause = f"the context worker's {name} is {theirs}, and this worker's is {ours}"
                raise RequestError(cause, StatusCode.FAILED_PRECONDITION)

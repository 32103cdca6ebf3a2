"""The `authorization` header: making one, and checking one. The caller supplies the time."""

import hashlib
import heapq
import hmac
import re
import secrets
from dataclasses import dataclass
from itertools import combinations

from grpc import StatusCode

from tailrace_rpc.auth.keys import Key
from tailrace_rpc.errors import RequestError

TOKEN_SECONDS = 600
CALL_WINDOW_SECONDS = 60
_HEADER = re.compile(
    r"Bearer (?P<claims>tr1\.(?P<form>token|call)\.(?P<key_id>[0-9a-f]{16})\.(?P<scopes>[a-z+]{1,64})"
    r"\.(?P<time>[0-9]{1,12})(?:\.(?P<nonce>[0-9a-f]{32}))?)\.(?P<mac>[0-9a-f]{64})"
)


def _mac(signing_key: bytes, *lines: str) -> str:
    return hmac.digest(signing_key, "\n".join(lines).encode(), "sha256").hex()


def make_token(key: Key, expiry: int) -> str:
    """A header that grants the key's scopes until `expiry`, in Unix seconds."""
    claims = f"tr1.token.{key.id}.{'+'.join(key.scopes)}.{expiry}"
    return f"Bearer {claims}.{_mac(key.signing_key(), claims)}"


def sign_call(key: Key, instance_id: str, method: str, body: bytes, now: int, nonce: str = "") -> str:
    """A header that is good for one call of `method` with these bytes, on one worker."""
    claims = f"tr1.call.{key.id}.{'+'.join(key.scopes)}.{now}.{nonce or secrets.token_hex(16)}"
    digest = hashlib.sha256(body).hexdigest()
    return f"Bearer {claims}.{_mac(key.signing_key(), claims, instance_id, method, digest)}"


def is_signed_call(header: str | None) -> bool:
    """Whether the header has that form. It verifies nothing."""
    match = _HEADER.fullmatch(header or "")
    return bool(match and match["form"] == "call")


@dataclass(frozen=True)
class Grant:
    """What a verified header allows."""

    scopes: tuple[str, ...]
    signed_call: bool

    @property
    def is_admin(self) -> bool:
        return "admin" in self.scopes and self.signed_call

    def require(self, scope: str | None) -> None:
        """Raises PERMISSION_DENIED unless the credential allows `scope`. With None, any scope is enough."""
        if scope is not None and scope not in self.scopes:
            raise RequestError(
                f"this needs the {scope} scope; the credential has {', '.join(self.scopes)}",
                StatusCode.PERMISSION_DENIED,
            )
        if scope == "admin" and not self.signed_call:
            raise RequestError("admin methods take a signed call, not a token", StatusCode.PERMISSION_DENIED)


class Verifier:
    """Checks headers for one worker instance. Not thread-safe: it remembers nonces, to refuse replays."""

    def __init__(self, key: Key, instance_id: str) -> None:
        self._key_id = key.id
        self._instance_id = instance_id
        self._signing_keys = {
            "+".join(scopes): key.derive(scopes).signing_key()
            for count in range(1, len(key.scopes) + 1)
            for scopes in combinations(key.scopes, count)
        }
        self._nonces: set[str] = set()
        self._nonces_by_time: list[tuple[int, str]] = []  # A heap.
        # Nonces signed up to this time have been dropped, so such calls stay refused even if the clock goes back.
        self._forgotten_through = -1

    def verify(self, header: str | None, method: str, body: bytes, now: float) -> Grant:
        if header is None:
            raise _refusal("no authorization header; `tailrace token` prints one")
        match = _HEADER.fullmatch(header)
        if not match or (match["form"] == "call") != bool(match["nonce"]):
            raise _refusal("malformed authorization header")
        if match["key_id"] != self._key_id:
            raise _refusal(f"the credential is from key {match['key_id']}, which is not this worker's")
        signing_key = self._signing_keys.get(match["scopes"])
        if signing_key is None:
            raise _refusal("the credential names unknown scopes")
        signed_call = match["form"] == "call"
        covered = (self._instance_id, method, hashlib.sha256(body).hexdigest()) if signed_call else ()
        if not hmac.compare_digest(match["mac"], _mac(signing_key, match["claims"], *covered)):
            raise _refusal("wrong signature")
        if signed_call:
            self._use_once(match["nonce"], int(match["time"]), now)
        elif int(match["time"]) <= now:
            raise _refusal("the token has expired")
        return Grant(tuple(match["scopes"].split("+")), signed_call)

    def _use_once(self, nonce: str, signed_at: int, now: float) -> None:
        while self._nonces_by_time and self._nonces_by_time[0][0] < now - CALL_WINDOW_SECONDS:
            self._forgotten_through, old = heapq.heappop(self._nonces_by_time)
            self._nonces.remove(old)
        if abs(now - signed_at) > CALL_WINDOW_SECONDS or signed_at <= self._forgotten_through:
            raise _refusal(f"the call was signed more than {CALL_WINDOW_SECONDS} s from the worker's clock")
        if nonce in self._nonces:
            raise _refusal("the signed call was used before")
        self._nonces.add(nonce)
        heapq.heappush(self._nonces_by_time, (signed_at, nonce))


def _refusal(reason: str) -> RequestError:
    return RequestError(reason, StatusCode.UNAUTHENTICATED)

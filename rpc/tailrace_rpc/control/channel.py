"""The calling side of gRPC: a channel that signs every call."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tailrace_rpc.auth.keys import Key, StrPath
from tailrace_rpc.auth.signing import TOKEN_SECONDS, make_token, sign_call
from tailrace_rpc.control import methods
from tailrace_rpc.control.methods import In, Method, Out
from tailrace_rpc.errors import RequestError, TailraceError
from tailrace_rpc.v1.control_pb2 import GetWorkerInfoRequest, WorkerInfo

CALL_SECONDS = 30.0

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.enable_http_proxy", 0),  # $http_proxy would carry even loopback calls elsewhere.
    ("grpc.use_local_subchannel_pool", 1),  # Channels share no connection, so no backoff or close either.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
# Without these, a peer that is stopped or cut off goes unnoticed.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# Trailing metadata on errors that the worker raised itself. A broken connection gives the same status codes.
FROM_WORKER = ("tailrace-refusal", "1")


def tls_credentials(tls: bool | StrPath) -> grpc.ChannelCredentials | None:
    """`tls` is False for no TLS, True to trust the system's CAs, or the path of a PEM file of CAs to trust."""
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    try:
        return grpc.ssl_channel_credentials(Path(tls).expanduser().read_bytes())
    except OSError as error:
        raise TailraceError(f"cannot read the TLS certificates in {tls}: {error.strerror}") from None


def open_grpc_channel(
    api: Any, address: str, credentials: grpc.ChannelCredentials | None, options: Sequence[Any] = (), **keywords: Any
) -> Any:
    """A plain channel. `api` is the module `grpc` or `grpc.aio`, and `options` add to ours or replace them."""
    merged = list(dict([*_OPTIONS, *options]).items())
    if credentials:
        return api.secure_channel(address, credentials, merged, **keywords)
    return api.insecure_channel(address, merged, **keywords)


def call_error(error: grpc.RpcError) -> RequestError:
    return RequestError(error.details() or error.code().name, error.code())


@contextlib.contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise call_error(error) from None
    except ValueError:  # What grpc raises once another thread has closed the channel.
        raise RequestError("the connection is closed", grpc.StatusCode.UNAVAILABLE) from None


class Stream(Generic[Out]):
    """A server stream. Any thread may cancel it."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __iter__(self) -> Iterator[Out]:
        return self

    def __next__(self) -> Out:
        try:
            response: Out = next(self._call)
        except grpc.RpcError as error:
            raise call_error(error) from None
        return response

    def cancel(self) -> None:
        self._call.cancel()


class Channel:
    """Thread-safe. Call `hello` first, to learn the worker's instance id, which every signature covers."""

    def __init__(self, address: str, key: Key, tls: bool | StrPath = False) -> None:
        self.address = address
        self.key = key
        self.tls = tls
        self._instance_id = ""
        self._is_router = False
        self._pending_calls: set[object] = set()  # Dropping a call's future would cancel the call.
        self._credentials = tls_credentials(tls)
        self._channel: grpc.Channel = self._open(grpc)

    def open_async(self) -> grpc.aio.Channel:
        """A second connection to the same worker, for the running event loop."""
        channel: grpc.aio.Channel = self._open(grpc.aio)
        return channel

    def hello(self, timeout: float = CALL_SECONDS, wait: bool = False) -> WorkerInfo:
        """Fetches the worker's info. With `wait`, a worker that is not listening yet has `timeout` to appear."""
        # A signed call needs the instance id, so this one call uses a token, limited to a single scope.
        token, method = self._token(self.key.scopes[-1]), methods.GET_WORKER_INFO
        try:
            info = self._call(method, GetWorkerInfoRequest(), timeout, token, wait).info
        except RequestError as error:
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                cause = str(error).rpartition("last error: ")[2]
                if "Socket closed" in cause and not self._credentials:
                    cause += " (does it take only TLS?)"
                raise RequestError(
                    f"no worker answers at {self.address}: {cause}", grpc.StatusCode.UNAVAILABLE
                ) from None
            if error.code == grpc.StatusCode.UNIMPLEMENTED:
                raise RequestError(f"{self.address} is no worker: it has no Control service", error.code) from None
            if error.code == grpc.StatusCode.UNAUTHENTICATED:
                raise RequestError(self.key.explain(str(error)), error.code) from None
            raise
        self._instance_id, self._is_router = info.instance_id, bool(info.routed_workers)
        return info

    def is_ready(self, timeout: float) -> bool:
        """Asks the standard health service."""
        with contextlib.suppress(RequestError), _as_request_error():
            stub: Any = HealthStub(self._channel)
            answer = stub.Check(HealthCheckRequest(service="readiness"), timeout=timeout)
            return bool(answer.status == answer.SERVING)
        return False

    def call(self, method: Method[In, Out], request: In, timeout: float = CALL_SECONDS) -> Out:
        return self._call(method, request, timeout, None, False)

    def start(
        self, method: Method[In, Out], request: In, timeout: float | None, header: str | None = None
    ) -> "grpc.Future[Out]":
        """Starts a unary call, which goes on whether or not the caller keeps the future.

        `header` is someone else's credential for this call, to send in place of the channel's own.
        """
        body, metadata = self.sign(method, request)
        if header is not None:
            metadata = (("authorization", header),)
        with _as_request_error():
            stub: Any = self._channel.unary_unary(method.path, None, method.response.FromString)
            future: grpc.Future[Out] = stub.future(body, timeout, metadata)
        self._pending_calls.add(future)
        future.add_done_callback(self._pending_calls.discard)
        return future

    def stream(self, method: Method[In, Out], request: In) -> Stream[Out]:
        body, metadata = self.sign(method, request)
        stub: Any = self._channel.unary_stream(method.path, None, method.response.FromString)
        return Stream(stub(body, metadata=metadata))

    def sign(self, method: Method[In, Out], request: In) -> tuple[bytes, tuple[tuple[str, str]]]:
        body = request.SerializeToString()
        if self._is_router:
            header = self._token(method.scope or self.key.scopes[-1])
        else:
            header = sign_call(self.key, self._instance_id, method.path, body, int(time.time()))
        return body, (("authorization", header),)

    def close(self) -> None:
        self._channel.close()

    def _token(self, scope: str) -> str:
        return make_token(self.key.derive([scope]), int(time.time()) + TOKEN_SECONDS)

    def _open(self, api: Any) -> Any:
        return open_grpc_channel(api, self.address, self._credentials)

    def _call(self, method: Method[In, Out], request: In, timeout: float, token: str | None, wait: bool) -> Out:
        body, metadata = self.sign(method, request)
        if token:
            metadata = (("authorization", token),)
        with _as_request_error():
            stub: Any = self._channel.unary_unary(method.path, None, method.response.FromString)
            response: Out = stub(body, timeout, metadata, wait_for_ready=wait)
        return response

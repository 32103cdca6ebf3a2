"""Credentials for a client that is built on the `tailrace.v1` stubs.

    with tailrace.auth.channel("127.0.0.1:50051") as channel:
        ControlStub(channel).ResetPrefixCache(ResetPrefixCacheRequest())

Most calls get a fresh token that has only the scope that they need. A call that needs the admin scope is signed. Its
signature covers the worker's instance id, which is fetched just before the call, so a channel outlives a restart.
"""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from tailrace_rpc.auth import signing
from tailrace_rpc.auth.keys import Key, StrPath, load_key, parse_scopes
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import open_grpc_channel, tls_credentials
from tailrace_rpc.v1.control_pb2 import GetWorkerInfoRequest
from tailrace_rpc.v1.control_pb2_grpc import ControlStub
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

__all__ = ["aio_channel", "channel", "make_token"]

_METHODS = {each.path: each for each in vars(methods).values() if isinstance(each, methods.Method)}


def channel(
    address: str, *, key_file: StrPath | None = None, tls: bool | StrPath = False, options: Sequence[Any] = ()
) -> grpc.Channel:
    """A gRPC channel that adds a credential to every call. Like any channel, it connects on first use.

    `address`, `key_file` and `tls` are as for `LLM.connect`, and `options` are gRPC's channel arguments. A call that
    has an `authorization` header of its own keeps it.
    """
    key = load_key(key_file)
    interceptor = _Interceptor(key)
    plain = open_grpc_channel(grpc, address, tls_credentials(tls), options)
    intercepted = grpc.intercept_channel(plain, interceptor)
    interceptor.control = ControlStub(intercepted)
    return intercepted


def aio_channel(
    address: str, *, key_file: StrPath | None = None, tls: bool | StrPath = False, options: Sequence[Any] = ()
) -> grpc.aio.Channel:
    """Like `channel`, for `grpc.aio`. Call it in the event loop that will use the channel."""
    key = load_key(key_file)
    interceptors = [_AioUnaryInterceptor(key), _AioStreamInterceptor(key)]  # grpc.aio gives each object one role.
    intercepted: grpc.aio.Channel = open_grpc_channel(
        grpc.aio, address, tls_credentials(tls), options, interceptors=interceptors
    )
    for interceptor in interceptors:
        interceptor.control = ControlStub(intercepted)
    return intercepted


def make_token(
    scopes: str | Iterable[str] | None = None, *, key_file: StrPath | None = None, ttl: float = signing.TOKEN_SECONDS
) -> str:
    """A value for the `authorization` header, which anyone who holds it can use for `ttl` seconds.

    `scopes` is a list, or names joined by commas. By default it is whichever of stats and events the key has.
    """
    if not 1 <= ttl <= 10**9:
        raise ValueError(f"ttl must be from 1 to {10**9} seconds, not {ttl}")
    key = load_key(key_file)
    if scopes is None:
        scopes = {"stats", "events"} & set(key.scopes) or {"stats"}
    wanted = parse_scopes(scopes if isinstance(scopes, str) else ",".join(scopes))
    if "admin" in wanted:
        raise ValueError("a token cannot call an admin method; tailrace.auth.channel signs such calls")
    return signing.make_token(key.derive(wanted), int(time.time() + ttl))


class _Call:
    """One outgoing call. It does no I/O, so the blocking and the asyncio interceptors share it."""

    def __init__(self, key: Key, details: Any, request: Any) -> None:
        self._key = key
        self._details = details
        self._began = time.monotonic()
        self._method = _METHODS.get(details.method if isinstance(details.method, str) else details.method.decode())
        if any(name == "authorization" for name, _ in details.metadata or ()):
            self._method = None
        # Naming an adapter by its path takes the admin scope too. A Generate request can do that, and so can any
        # request that is later sent through an attachment, so Attach is always signed.
        names_adapter = isinstance(request, GenerateRequest) and request.lora_request.lora_path
        self.is_signed = bool(
            self._method and (self._method.scope == "admin" or self._method is methods.ATTACH or names_adapter)
        )
        # The signature covers the request's bytes, so the caller must not be able to change them meanwhile.
        self.request = copy.deepcopy(request) if self.is_signed else request
        self.info_options = {"timeout": details.timeout, "wait_for_ready": details.wait_for_ready}

    def details(self, instance_id: str) -> Any:
        """The call's details, with its credential. Health checks and reflection need none."""
        details, key, now = self._details, self._key, int(time.time())
        if self._method is None:
            return details
        if self.is_signed:
            body = self.request if isinstance(self.request, bytes) else self.request.SerializeToString()
            header = signing.sign_call(key, instance_id, self._method.path, body, now)
            if details.timeout is not None:  # Fetching the instance id has used some of the time.
                details = details._replace(timeout=details.timeout - (time.monotonic() - self._began))
        else:
            # If the key lacks the method's scope, the worker's refusal names it.
            scope = self._method.scope if self._method.scope in key.scopes else key.scopes[-1]
            header = signing.make_token(key.derive([scope]), now + signing.TOKEN_SECONDS)
        return details._replace(metadata=[*(details.metadata or ()), ("authorization", header)])


class _Signer:
    control: Any  # A stub on the channel that this intercepts. It can only be made after the channel.

    def __init__(self, key: Key) -> None:
        self._key = key


class _Interceptor(_Signer, grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        call, instance_id = _Call(self._key, client_call_details, request), ""
        if call.is_signed:
            info = self.control.GetWorkerInfo.future(GetWorkerInfoRequest(), **call.info_options)
            if info.exception():
                return info  # A failed call has the same interface whatever its method, so it can stand for this one.
            instance_id = info.result().info.instance_id
        return continuation(call.details(instance_id), call.request)

    intercept_unary_stream = intercept_unary_unary


class _AioSigner(_Signer):
    async def _intercept(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        call, instance_id = _Call(self._key, client_call_details, request), ""
        if call.is_signed:
            response = await self.control.GetWorkerInfo(GetWorkerInfoRequest(), **call.info_options)
            instance_id = response.info.instance_id
        return await continuation(call.details(instance_id), call.request)


class _AioUnaryInterceptor(_AioSigner, grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = _AioSigner._intercept


class _AioStreamInterceptor(_AioSigner, grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = _AioSigner._intercept

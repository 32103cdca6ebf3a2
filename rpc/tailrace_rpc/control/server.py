"""gRPC server set-up. The only way to add a method puts it behind the HMAC check."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tailrace_rpc.auth.signing import Grant, Verifier
from tailrace_rpc.control.channel import FROM_WORKER, KEEPALIVE
from tailrace_rpc.control.methods import SERVICES, Method
from tailrace_rpc.errors import EngineDeadError, RequestError, TailraceError, describe
from tailrace_rpc.limits import MAX_IMAGE_BYTES, MAX_REQUEST_BYTES, MAX_WAIT_SECONDS

logger = logging.getLogger("tailrace.server")

Context = grpc.aio.ServicerContext[Any, Any]
# A coroutine function for a unary method, an async generator function for a streaming one.
Handler = Callable[[Any], Awaitable[Message] | AsyncGenerator[Message, None]]

caller: ContextVar[Grant] = ContextVar("caller")  # Within a handler: what its call's credential allows.
connection: ContextVar[str] = ContextVar("connection")  # Within a handler: the address that its call came from.

_NO_REUSEPORT = ("grpc.so_reuseport", 0)  # Otherwise two servers bind one port with no error.
_OPTIONS = [
    _NO_REUSEPORT,
    ("grpc.max_receive_message_length", 2 * MAX_REQUEST_BYTES + MAX_IMAGE_BYTES),
    # By default, calls are cancelled at random once 1,000 wait for the event loop to pick them up.
    ("grpc.server.max_pending_requests", 1 << 17),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 17),
    ("grpc.server_max_unrequested_time_in_server", MAX_WAIT_SECONDS),  # And so are those that have waited 30 s.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]


def make_server(
    handlers: Mapping[Method[Any, Any], Handler],
    verifier: Verifier,
    health_service: health_pb2_grpc.HealthServicer,
    *,
    keepalive: bool,
) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS + (KEEPALIVE if keepalive else []))
    by_path = {method.path: method for method in handlers}
    for service in SERVICES:
        guarded = {}
        for descriptor in service.methods:
            if method := by_path.get(f"/{service.full_name}/{descriptor.name}"):
                guarded[descriptor.name] = _guard(method, handlers[method], verifier, descriptor.server_streaming)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, guarded)])
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    names = [service.full_name for service in SERVICES] + [health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server, _pool_with_json_names(names))
    return server


def make_health_server(health_service: health_pb2_grpc.HealthServicer) -> grpc.aio.Server:
    """A server with only the health service, for probes that can use neither TLS nor headers."""
    server = grpc.aio.server(options=[_NO_REUSEPORT])
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    return server


def bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None = None) -> str:
    """Listens on HOST:PORT, and returns the bound address. For port 0, that has the port that the system chose."""
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise TailraceError(f"cannot listen on {address}: is it in use, or not this host's?") from None
    return f"{address.rpartition(':')[0]}:{port}"


def _pool_with_json_names(services: list[str]) -> descriptor_pool.DescriptorPool:
    """Descriptors for reflection. Python's stubs omit default JSON names, which makes grpcurl print snake_case."""
    pool, default = descriptor_pool.DescriptorPool(), descriptor_pool.Default()

    @functools.cache
    def add(name: str) -> None:
        file = FileDescriptorProto.FromString(default.FindFileByName(name).serialized_pb)
        for dependency in file.dependency:
            add(dependency)
        for message in file.message_type:
            fields = default.FindMessageTypeByName(f"{file.package}.{message.name}").fields_by_name
            for field in message.field:
                field.json_name = fields[field.name].json_name
        pool.Add(file)

    for service in services:
        add(default.FindServiceByName(service).file.name)
    return pool


def _guard(
    method: Method[Any, Any], handler: Callable[[Any], Any], verifier: Verifier, streaming: bool
) -> "grpc.RpcMethodHandler[Any, Any]":
    """Wraps `handler` in the HMAC and scope checks.

    No deserializer is registered: the signature covers the raw bytes, and is verified before they are decoded.
    """

    def verify_and_decode(body: bytes, context: Context) -> Message:
        header = next((value for name, value in context.invocation_metadata() or () if name == "authorization"), None)
        grant = verifier.verify(header if isinstance(header, str) else None, method.path, body, time.time())
        grant.require(method.scope)
        caller.set(grant)
        connection.set(context.peer())
        try:
            request: Message = method.request.FromString(body)
        except DecodeError:
            raise RequestError(f"the request is not a valid {method.request.__name__}") from None
        refuse_unknown_fields(request)
        return request

    async def unary(body: bytes, context: Context) -> Any:
        async with _as_status(method, context):
            return await handler(verify_and_decode(body, context))

    async def stream(body: bytes, context: Context) -> None:
        # Writing, rather than yielding, lets a cancelled call close the handler's generator at once.
        async with (
            _as_status(method, context),
            contextlib.aclosing(handler(verify_and_decode(body, context))) as responses,
        ):
            async for response in responses:
                try:
                    await context.write(response)
                except (grpc.aio.BaseError, TimeoutError):
                    raise asyncio.CancelledError from None  # The client has gone, and no status can follow.

    make = grpc.unary_stream_rpc_method_handler if streaming else grpc.unary_unary_rpc_method_handler
    return make(stream if streaming else unary, response_serializer=method.response.SerializeToString)


@contextlib.asynccontextmanager
async def _as_status(method: Method[Any, Any], context: Context) -> AsyncIterator[None]:
    """Turns a handler's exception into a gRPC status."""
    try:
        yield
    except RequestError as error:
        # Details travel in a header, and clients drop headers of more than 8 KiB.
        details = str(error).encode(errors="backslashreplace")[-2000:].decode(errors="ignore")
        await context.abort(error.code, details, (FROM_WORKER,))
    except EngineDeadError as error:  # No FROM_WORKER trailer: the caller should treat it as a broken connection.
        await context.abort(grpc.StatusCode.UNAVAILABLE, describe(error))
    except (OSError, MemoryError) as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the worker ran short: {describe(error)}")
    except Exception as error:
        logger.exception("%s failed", method.name)
        await context.abort(grpc.StatusCode.INTERNAL, describe(error))


def refuse_unknown_fields(request: Message) -> None:
    """An option from a newer client must not be ignored."""
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise RequestError(f"{type(request).__name__} has a field that this worker does not know")

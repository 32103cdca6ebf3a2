"""What every route does around its handler: check the token, read the body, watch the caller, and write the answer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace_rpc.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_BYTES
from tailrace_tools.http_api.backend import Backend, Call
from tailrace_tools.http_api.errors import ApiError, as_api_error
from tailrace_tools.http_api.event_stream import Events, EventStream
from tailrace_tools.http_api.metrics import Metrics
from tailrace_tools.http_api.openai.requests import Body

MAX_BODY_BYTES = 2 * MAX_REQUEST_BYTES  # JSON is longer than the worker's encoding.
MAX_DATA_URL_BYTES = MAX_IMAGE_BYTES * 4 // 3  # A body with messages may have this much more, in data: URLs.
MAX_ADMIN_BODY_BYTES = 1 << 16  # It is read before the caller's signature is verified.
OPEN, ANY_SCOPE, ADMIN = "open", "any", "admin"
_CLIENT_LEFT = 499  # nginx's status for it. Only the metrics see it.


class Endpoint(NamedTuple):
    method: str
    path: str
    scope: str  # What the token must have: one of a key's scopes, ANY_SCOPE or OPEN. ADMIN needs a signed call.
    # It takes a `Call`, and the body if it has such a parameter. It returns JSON data, `Events` or a `Response`.
    handler: Callable[..., Awaitable[Any]]

    @property
    def body_type(self) -> type[Body] | None:
        body_type: type[Body] | None = self.handler.__annotations__.get("body")
        return body_type


class EndpointApp:
    """The ASGI application for one endpoint."""

    def __init__(self, endpoint: Endpoint, backend: Backend, metrics: Metrics, client_timeout: float) -> None:
        self._endpoint, self._backend, self._metrics = endpoint, backend, metrics
        self._client_timeout = client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._metrics.in_flight.track_inprogress():
            try:
                status = await self._answer(Request(scope, receive), send)
            except ClientDisconnect:
                status = _CLIENT_LEFT
            except Exception as failure:
                error = as_api_error(failure)
                await _json(error.body, status := error.status, error.headers)(scope, receive, send)
        self._metrics.requests.labels(self._endpoint.path, status).inc()

    async def _answer(self, request: Request, send: Send) -> int:
        """Returns the status. It raises only if it has sent nothing, or if the caller has gone."""
        endpoint, tenant, signature = self._endpoint, "", ""
        if endpoint.scope == ADMIN:
            signature = self._backend.signed_call(request.headers.get("authorization"))
        elif endpoint.scope != OPEN:  # Before the body, so that a stranger's costs no memory.
            needed = None if endpoint.scope == ANY_SCOPE else endpoint.scope
            tenant = self._backend.authorize(request.headers.get("authorization"), needed)
        body = [endpoint.body_type.parse(await self._read_body(request))] if endpoint.body_type else []
        async with _until_disconnect(request.receive):
            answer = await endpoint.handler(Call(self._backend, tenant, request.path_params, signature), *body)
            if isinstance(answer, Events):
                return await EventStream(send).run(answer)
        response = answer if isinstance(answer, Response) else _json(answer)
        await response(request.scope, request.receive, send)
        return response.status_code

    async def _read_body(self, request: Request) -> bytes:
        most = MAX_ADMIN_BODY_BYTES if self._endpoint.scope == ADMIN else MAX_BODY_BYTES
        message = f"the body has more than {most} bytes"
        if self._endpoint.body_type and "messages" in self._endpoint.body_type.model_fields:
            most += MAX_DATA_URL_BYTES
            message += f" besides its images, or more than {most} in all"
        too_large = ApiError(413, message)
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(self._client_timeout):
                async for piece in request.stream():
                    body += piece
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body took more than {self._client_timeout:g} s to arrive") from None
        if len(body) > MAX_BODY_BYTES and len(body) - _data_url_bytes(body) > MAX_BODY_BYTES:
            raise too_large
        return _with_query(bytes(body), request) if self._endpoint.scope == ADMIN else bytes(body)


def _with_query(body: bytes, request: Request) -> bytes:
    """An admin route needs no body, and its fields may be in the query instead, as in vLLM's `/pause?mode=keep`."""
    if body and request.query_params:
        raise ApiError(400, "give the fields in the body or in the query, and not in both")
    return body or orjson.dumps(dict(request.query_params))


def _data_url_bytes(body: bytearray) -> int:
    """The size of a body's first data: URLs. Long strings are quick to parse, unlike other JSON of that size."""
    size = end = 0
    for _ in range(MAX_IMAGES):
        if (start := body.find(b'"data:', end)) < 0 or (end := body.find(b'"', start + 1)) < 0:
            break
        size += end - start
    return size


def _json(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(data), status, headers, "application/json")


@contextlib.asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block when the caller goes, and raises `ClientDisconnect` in its place."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()

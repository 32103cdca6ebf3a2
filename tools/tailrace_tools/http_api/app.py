"""The table of routes. `endpoint.py` wraps each handler, and `server.py` serves them."""

from typing import Any

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.routing import Route, Router

from tailrace_rpc import VERSION
from tailrace_tools.http_api import training
from tailrace_tools.http_api.backend import Backend, Call
from tailrace_tools.http_api.endpoint import ADMIN, ANY_SCOPE, OPEN, Endpoint, EndpointApp
from tailrace_tools.http_api.errors import ApiError
from tailrace_tools.http_api.metrics import Metrics
from tailrace_tools.http_api.openai import lookups
from tailrace_tools.http_api.openai.chat import chat
from tailrace_tools.http_api.openai.completions import complete
from tailrace_tools.http_api.openapi import describe_api


class _AnyPath(PathConvertor):
    regex = "(?s:.*)"  # Starlette's own stops at a line break.


register_url_convertor("any_path", _AnyPath())


def api_endpoints(metrics: Metrics) -> list[Endpoint]:
    async def openapi(call: Call) -> dict[str, Any]:
        """Give this document."""
        return describe_api(endpoints)

    endpoints = [
        Endpoint("POST", "/v1/chat/completions", "generate", chat),
        Endpoint("POST", "/v1/completions", "generate", complete),
        Endpoint("GET", "/v1/models", ANY_SCOPE, lookups.list_models),
        Endpoint("GET", "/v1/models/{model:path}", ANY_SCOPE, lookups.get_model),
        Endpoint("POST", "/tokenize", "generate", lookups.tokenize),
        Endpoint("POST", "/detokenize", "generate", lookups.detokenize),
        Endpoint("POST", "/v1/chat/completions/render", "generate", lookups.render_chat),
        Endpoint("POST", "/v1/completions/render", "generate", lookups.render_completions),
        *(Endpoint("POST", path, ADMIN, handler) for path, handler in training.ADMIN_ROUTES.items()),
        Endpoint("GET", "/training_state", ANY_SCOPE, training.get_state),
        Endpoint("GET", "/health", OPEN, health),
        Endpoint("GET", "/version", ANY_SCOPE, version),
        Endpoint("GET", "/metrics", "stats", metrics.scrape),
        Endpoint("GET", "/openapi.json", ANY_SCOPE, openapi),
    ]
    return endpoints


def scraper_endpoints(metrics: Metrics) -> list[Endpoint]:
    """For `--metrics-listen`."""
    return [Endpoint("GET", "/metrics", OPEN, metrics.scrape), Endpoint("GET", "/health", OPEN, health)]


def make_app(endpoints: list[Endpoint], backend: Backend, metrics: Metrics, client_timeout: float) -> Router:
    def serve(endpoint: Endpoint) -> EndpointApp:
        return EndpointApp(endpoint, backend, metrics, client_timeout)

    async def refuse(call: Call) -> None:
        path = "/" + call.path_params["path"]
        if methods := [each.method for each in endpoints if each.path == path]:
            raise ApiError(405, f"{path} takes only {methods[0]}")
        hint = "" if "/v1/" in path else "; a client's base URL must end with /v1"
        raise ApiError(404, f"there is no route {path!r:.200}{hint}")

    routes = [Route(each.path, serve(each), methods=[each.method]) for each in endpoints]
    return Router([*routes, Route("/{path:any_path}", serve(Endpoint("", "other", ANY_SCOPE, refuse)))])


async def health(call: Call) -> dict[str, str]:
    """Answer 200 if requests can run, and otherwise 503."""
    if not await call.backend.is_ready():
        raise ApiError(503, "the worker is not ready")
    return {"status": "ok"}


async def version(call: Call) -> dict[str, str]:
    """Give Tailrace's version."""
    return {"version": VERSION}

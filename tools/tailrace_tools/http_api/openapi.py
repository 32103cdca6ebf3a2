"""The OpenAPI document, made from the handlers' annotations and docstrings."""

from typing import Any, get_args

from pydantic import TypeAdapter
from starlette.responses import Response
from starlette.routing import compile_path

from tailrace_rpc import VERSION
from tailrace_tools.http_api.endpoint import ADMIN, ANY_SCOPE, OPEN, Endpoint
from tailrace_tools.http_api.errors import ErrorBody
from tailrace_tools.http_api.event_stream import Events

_NEEDS = {
    OPEN: "no token",
    ANY_SCOPE: "a token of any scope",
    ADMIN: "a signed call with the admin scope in place of a token; `tailrace sign` prints one",
}


def describe_api(endpoints: list[Endpoint]) -> dict[str, Any]:
    types: set[Any] = {ErrorBody, *(each.body_type for each in endpoints), *map(_answer_type, endpoints)} - {
        None,
        Response,
    }
    schemas, shared = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(each)) for each in sorted(types, key=repr)],
        ref_template="#/components/schemas/{model}",
    )

    def json_of(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind, "validation"]}}

    paths = {}
    for endpoint in endpoints:
        _, path, parameters = compile_path(endpoint.path)
        answer = _answer_type(endpoint)
        content = {"text/plain": {}} if answer is Response else json_of(answer)
        if _streams(endpoint):
            content["text/event-stream"] = {}
        needs = _NEEDS.get(endpoint.scope, f"the {endpoint.scope} scope")
        operation: dict[str, Any] = {
            "summary": endpoint.handler.__doc__,
            "description": f"It needs {needs}.",
            "security": [] if endpoint.scope == OPEN else [{"token": []}],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters
            ],
            "responses": {
                "200": {"description": "Success.", "content": content},
                "default": {"description": "An error.", "content": json_of(ErrorBody)},
            },
        }
        if endpoint.body_type:
            is_required = endpoint.scope != ADMIN  # An admin route's fields may be in the query.
            operation["requestBody"] = {"required": is_required, "content": json_of(endpoint.body_type)}
        paths[path] = {endpoint.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tailrace", "version": VERSION},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _streams(endpoint: Endpoint) -> bool:
    return Events in get_args(endpoint.handler.__annotations__["return"])


def _answer_type(endpoint: Endpoint) -> Any:
    returned = endpoint.handler.__annotations__["return"]
    return get_args(returned)[0] if _streams(endpoint) else returned

"""`tailrace sign`: the credential with which curl or grpcurl makes one admin call."""

import time
from typing import Any

import click
from google.protobuf import json_format
from google.protobuf.message import Message

from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.auth.signing import sign_call
from tailrace_rpc.control import methods
from tailrace_tools.options import DEFAULT_ADDRESS, connection_flags, open_channel

_ADMIN_METHODS = {
    each.path.lstrip("/"): each
    for each in vars(methods).values()
    if isinstance(each, methods.Method) and each.scope == "admin" and each.name.startswith("Control/")
}


@click.command()
@click.argument("target")
@click.argument("body", default="{}")
@click.option("--connect", default=DEFAULT_ADDRESS, show_default=True, metavar="HOST:PORT", help="The worker.")
@click.option("--instance-id", help="The worker's instance id. With it, the worker need not be asked.")
@connection_flags
def sign(target: str, body: str, connect: str, instance_id: str | None, **connection: Any) -> None:
    """Print the `authorization` header for one admin call, which is good once, for a minute.

    TARGET is an HTTP route such as /pause, or a gRPC method such as tailrace.v1.Control/Sleep. BODY is the JSON that
    curl or grpcurl will send.
    """
    method, request = _read_grpc_call(target, body) if "tailrace.v1." in target else _read_http_call(target, body)
    key = load_key(connection["key_file"]).derive(["admin"])
    if instance_id is None:
        with open_channel(connect, **connection) as channel:
            instance_id = channel.hello().instance_id
    click.echo(sign_call(key, instance_id, method.path, request.SerializeToString(), int(time.time())))


def _read_grpc_call(name: str, body: str) -> tuple[methods.Method[Any, Any], Message]:
    if (method := _ADMIN_METHODS.get(name.lstrip("/"))) is None:
        raise click.UsageError(f"{name} is no admin method; those are {', '.join(_ADMIN_METHODS)}")
    try:
        return method, json_format.Parse(body, method.request())
    except json_format.ParseError as error:
        raise click.UsageError(f"BODY is no {method.request.__name__}: {error}") from None


def _read_http_call(route: str, body: str) -> tuple[methods.Method[Any, Any], Message]:
    from tailrace_tools.http_api.errors import ApiError  # These import pydantic, which other commands do without.
    from tailrace_tools.http_api.training import ADMIN_ROUTES

    if route not in ADMIN_ROUTES:
        raise click.UsageError(f"{route} is no admin route; those are {', '.join(ADMIN_ROUTES)}")
    try:
        parsed = ADMIN_ROUTES[route].__annotations__["body"].parse(body.encode(errors="surrogateescape"))
    except ApiError as error:
        raise click.UsageError(f"BODY does not suit {route}: {error}") from None
    return parsed.method, parsed.as_request()

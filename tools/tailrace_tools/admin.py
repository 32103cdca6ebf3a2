"""The commands for keys, tokens and the admin calls."""

from typing import Any

import click

from tailrace import auth
from tailrace._connection.launch import init_worker
from tailrace_rpc.auth.keys import Key, load_key, parse_scopes, write_key
from tailrace_rpc.auth.signing import TOKEN_SECONDS
from tailrace_rpc.control import methods
from tailrace_rpc.v1.control_pb2 import ResetPrefixCacheRequest, ShutdownRequest
from tailrace_tools.options import config_from_flags, key_file_flag, open_channel, worker_address, worker_flags


@click.group()
def key() -> None:
    """Make key files."""


@key.command()
@click.argument("file")
def new(file: str) -> None:
    """Write a new root key to FILE, which must not exist."""
    write_key(Key.generate(), file)


@key.command()
@click.argument("file", required=False)
@click.option("--scopes", required=True, help="Comma-separated, from admin, events, generate and stats.")
@key_file_flag
def derive(file: str | None, scopes: str, key_file: str | None) -> None:
    """Derive a key that has only the given scopes. Write it to FILE, or else to standard output."""
    derived = load_key(key_file).derive(parse_scopes(scopes))
    if file:
        write_key(derived, file)
    else:
        click.echo(derived.to_line())


@click.command()
@click.option("--scopes", help="Comma-separated. Default: whichever of stats and events the key has.")
@click.option(
    "--ttl", type=click.IntRange(1, 10**9), default=TOKEN_SECONDS, show_default=True, help="Lifetime in seconds."
)
@key_file_flag
def token(scopes: str | None, ttl: int, key_file: str | None) -> None:
    """Print a token: the `authorization` header of a gRPC call, or an API key for HTTP."""
    if scopes is not None and "admin" in parse_scopes(scopes):
        raise click.UsageError(
            "admin methods take no token; use `tailrace init`, `reset-cache` or `shutdown`, or `sign`"
        )
    click.echo(auth.make_token(scopes, key_file=key_file, ttl=ttl))


@click.command()
@click.option("--model", required=True, help="A Hugging Face name, or a folder on the worker's host.")
@worker_address
@worker_flags
def init(model: str, address: str, key_file: str | None, tls: bool, tls_ca: str | None, **flags: Any) -> None:
    """Load a model into the worker at ADDRESS, which was started without one."""
    with open_channel(address, key_file, tls, tls_ca) as channel:
        try:
            init_worker(channel, config_from_flags(model, flags))
        except TimeoutError as error:
            raise click.ClickException(f"the worker at {address} does not answer: {error}") from None
    click.echo(f"The worker at {address} serves {model}.")


@click.command()
@worker_address
def reset_cache(**connection: Any) -> None:
    """Empty the prefix cache of the worker at ADDRESS."""
    with open_channel(**connection) as channel:
        channel.call(methods.RESET_PREFIX_CACHE, ResetPrefixCacheRequest())
    click.echo("The prefix cache is empty.")


@click.command()
@worker_address
@click.option("--now", is_flag=True, help="Fail running requests, rather than let them finish.")
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0),
    help="Seconds that running requests get to finish. Default: the worker's own --drain-timeout.",
)
def shutdown(now: bool, drain_timeout: float | None, **connection: Any) -> None:
    """Stop the worker at ADDRESS."""
    if now and drain_timeout is not None:
        raise click.UsageError("--now does not drain, so it takes no --drain-timeout")
    with open_channel(**connection) as channel:
        channel.call(methods.SHUTDOWN, ShutdownRequest(drain=not now, drain_timeout=drain_timeout))
    click.echo("The worker is stopping." if now else "The worker stops when its requests have finished.")

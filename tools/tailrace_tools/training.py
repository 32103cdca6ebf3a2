"""The commands that update a running worker's weights, pause it, and put it to sleep."""

import os
from collections.abc import Callable
from typing import Any

import click
from grpc import StatusCode

from tailrace_rpc.control import methods
from tailrace_rpc.control.methods import In, Method
from tailrace_rpc.errors import RequestError
from tailrace_rpc.host.addresses import is_loopback
from tailrace_rpc.limits import MAX_WAIT_SECONDS
from tailrace_rpc.training import MAX_WEIGHT_VERSION, PAUSE_MODES
from tailrace_rpc.v1 import control_pb2 as pb
from tailrace_tools.options import F, apply_decorators, open_channel, worker_address


def _call_flags(command: F) -> F:
    """Adds the keyword arguments of `_call`."""
    seconds = click.FloatRange(0, MAX_WAIT_SECONDS, min_open=True)
    timeout = click.option("--timeout", type=seconds, default=600, show_default=True, help="Seconds to wait at most.")
    return apply_decorators(command, worker_address, timeout)


def _mode_flag(default: str) -> Callable[[F], F]:
    help_text = "Whether unfinished requests finish first, are aborted, or are kept and go on afterwards."
    return click.option(
        "--mode", type=click.Choice(list(PAUSE_MODES)), default=default, show_default=True, help=help_text
    )


def _tag_flag(command: F) -> F:
    help_text = "kv_cache, or model. Repeat the flag for both, which is the default."
    return click.option("--tag", "tags", multiple=True, help=help_text)(command)


@click.command()
@click.argument("folder")
@_call_flags
@_mode_flag("wait")
@click.option("--weight-version", type=click.IntRange(0, MAX_WEIGHT_VERSION), help="Default: the last one plus 1.")
def update_weights(folder: str, mode: str, weight_version: int | None, **flags: Any) -> None:
    """Give the worker at ADDRESS the weights in FOLDER, which has safetensors files and is on the worker's host."""
    if folder and is_loopback(flags["address"].rpartition(":")[0]):  # The worker has a working directory of its own.
        folder = os.path.abspath(folder)
    request = pb.UpdateWeightsRequest(folder=folder, mode=PAUSE_MODES[mode], weight_version=weight_version)
    _call(methods.UPDATE_WEIGHTS, request, **flags)


@click.command()
@_call_flags
@_mode_flag("abort")
def pause(mode: str, **flags: Any) -> None:
    """Stop generation in the worker at ADDRESS, until `tailrace resume`. New requests wait."""
    _call(methods.PAUSE_GENERATION, pb.PauseGenerationRequest(mode=PAUSE_MODES[mode]), **flags)


@click.command()
@_call_flags
def resume(**flags: Any) -> None:
    """End the pause of the worker at ADDRESS."""
    _call(methods.RESUME_GENERATION, pb.ResumeGenerationRequest(), **flags)


@click.command()
@_call_flags
@_tag_flag
@_mode_flag("wait")
def sleep(tags: tuple[str, ...], mode: str, **flags: Any) -> None:
    """Make the worker at ADDRESS give memory back, until `tailrace wakeup`. New requests fail."""
    _call(methods.SLEEP, pb.SleepRequest(tags=tags, mode=PAUSE_MODES[mode]), **flags)


@click.command()
@_call_flags
@_tag_flag
def wakeup(tags: tuple[str, ...], **flags: Any) -> None:
    """Wake up what sleeps in the worker at ADDRESS."""
    _call(methods.WAKE_UP, pb.WakeUpRequest(tags=tags), **flags)


def _call(method: Method[In, Any], request: In, timeout: float, **connection: Any) -> None:
    """Makes the call, and prints the worker's state after it."""
    with open_channel(**connection) as channel:
        try:
            state: pb.TrainingState = channel.call(method, request, timeout).state
        except RequestError as error:
            if error.code != StatusCode.DEADLINE_EXCEEDED:
                raise
            cause = f"no answer within --timeout ({timeout:g} s); the worker may be waiting for requests to finish"
            raise click.ClickException(cause) from None
    conditions = ["paused"] * state.paused + [f"asleep ({', '.join(state.sleeping)})"] * bool(state.sleeping)
    click.echo(f"The worker is {' and '.join(conditions) or 'serving'}, with weight version {state.weight_version}.")

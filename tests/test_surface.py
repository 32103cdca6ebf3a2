"""What is public stays as it is. `python -m tests.test_surface` adds what is new to the snapshot, and drops nothing."""

import dis
import importlib
import inspect
from pathlib import Path

import click

from tailrace import BatchError, CompletionOutput, LogprobMode, RequestOutput, WorkerInfo
from tailrace_executor.engine import BlockMover
from tailrace_tools.cli import main
from tailrace_tools.http_api.app import api_endpoints
from tailrace_tools.http_api.metrics import Metrics

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
MODULES = [
    *("tailrace", "tailrace.auth", "tailrace.llmapi", "tailrace.lm_eval", "tailrace.postprocessors", "tailrace.v1"),
    *("tailrace_executor.engine", "tailrace_executor.transfer", "tailrace.inputs"),
]
NOT_MADE_BY_CALLERS = (BatchError, BlockMover, CompletionOutput, LogprobMode, RequestOutput, WorkerInfo)


def shown(value):
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "..."


def parameters(name, function):
    """One line for each, so that a new one at the end changes no old line."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        if each.name != "self":
            yield f"{name}({position}{each.replace(annotation=each.empty, default=each.empty)}{default})"


def members(name, thing):
    yield name
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("tailrace")]
        yield from (f"{name} is {base.__name__}" for base in thing.__mro__[1:] if issubclass(base, Exception))
        if thing not in NOT_MADE_BY_CALLERS and any({"__init__", "__new__"} & set(vars(base)) for base in ours):
            yield from parameters(name, thing)
        fields = [each for base in ours for each in inspect.get_annotations(base) if each[0] != "_"]
        inits = [vars(base)["__init__"] for base in ours if "__init__" in vars(base)]
        steps = [step for init in inits for step in dis.get_instructions(init)]
        fields += [step.argval for step in steps if step.opname == "STORE_ATTR" and step.argval[0] != "_"]
        protocols = ("__enter__", "__await__", "__iter__", "__aiter__", "__next__", "__anext__")
        for own in {*fields, *(each for base in ours for each in vars(base) if each[0] != "_" or each in protocols)}:
            method = getattr(thing, own, None) if own not in fields else None
            yield from members(
                f"{name}.{own}", method if inspect.isfunction(method) or inspect.ismethod(method) else None
            )
    elif inspect.isroutine(thing):
        yield from parameters(name, thing)


def commands(name, command):
    yield name
    for place, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"{name} {place}: {each.name.upper()}"
    for each in (each for each in command.params if isinstance(each, click.Option)):
        yield from (f"{name} {flag}" for flag in each.opts + each.secondary_opts)
    for own, each in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {own}", each)


def surface():
    lines = set(commands("$ tailrace", main))
    lines.update(f"{each.method} {each.path}" for each in api_endpoints(Metrics))
    for module in map(importlib.import_module, MODULES):
        lines.update(
            line for name in module.__all__ for line in members(f"{module.__name__}.{name}", getattr(module, name))
        )
    return lines


def test_nothing_public_has_gone_or_come_unawares():
    promised, present = set(SNAPSHOT.read_text().splitlines()), surface()
    assert sorted(promised - present) == [], "programs written against a release would break"
    assert sorted(present - promised) == [], "if these are to be public for good, run `make promise`"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(surface() | set(SNAPSHOT.read_text().splitlines()))))

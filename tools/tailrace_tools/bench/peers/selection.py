"""`--only` and `--skip`: which entrants take part in a comparison."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from tailrace_tools.bench.peers.entrant import Entrant
from tailrace_tools.options import apply_decorators

F = TypeVar("F", bound=Callable[..., Any])

_ENGINES = ("logits", "in-process", "transformers", "vllm", "llama.cpp", "openvino")
_STAGES = ("accuracy", "tuning")


def selection_flags(command: F) -> F:
    def flag(name: str, extra_names: Sequence[str], help_text: str) -> Callable[[F], F]:
        def check(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
            for value in values:
                if value not in extra_names and value.partition(":")[0] not in _ENGINES:
                    raise click.BadParameter(f"{value!r} is not one of {', '.join([*_ENGINES, *extra_names])}")
            return values

        help_text += " Repeat the flag for more."
        return click.option(name, multiple=True, metavar="ENGINE[:PRECISION]", callback=check, help=help_text)

    only = f"Run only Tailrace and this engine, such as vllm or vllm:float32. The engines are {', '.join(_ENGINES)}."
    skip = "Leave out this engine. `accuracy` leaves out the KL divergences, and `tuning` the trial of peers' settings."
    return apply_decorators(command, flag("--only", ["tailrace"], only), flag("--skip", _STAGES, skip))


def select(entrants: Sequence[Entrant], only: Sequence[str], skip: Sequence[str]) -> list[Entrant]:
    """Tailrace always takes part. Skipping an engine that is not installed is no error, but asking for it is."""
    for name in (*only, *(name for name in skip if ":" in name)):
        if not any(_is_named(each, [name]) for each in entrants):
            present = ", ".join(dict.fromkeys(f"{each.engine}:{each.precision.name}" for each in entrants))
            raise click.UsageError(f"{name} is not in this comparison, which has {present}")
    return [
        each
        for each in entrants
        if each.engine == "tailrace" or ((not only or _is_named(each, only)) and not _is_named(each, skip))
    ]


def _is_named(entrant: Entrant, names: Sequence[str]) -> bool:
    return any(name.lower() in (entrant.engine, f"{entrant.engine}:{entrant.precision.name}".lower()) for name in names)

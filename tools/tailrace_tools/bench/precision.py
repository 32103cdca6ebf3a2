"""The precisions that the benchmarks compare, and how to ask Tailrace for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from tailrace_tools.options import llm_arguments

F = TypeVar("F", bound=Callable[..., Any])

# The option of `LLM` that selects each precision.
_OPTIONS = {"float32": "dtype", "bfloat16": "dtype", "int8": "quantization", "int4": "quantization"}


@dataclass(frozen=True)
class Precision:
    """What an engine runs in: `name` as the engine spells it, such as "int8" or "Q8_0"."""

    name: str
    kv_cache: str = ""  # The type of keys and values. Empty if it is the same as `name`.

    @classmethod
    def of_worker(cls, info: Mapping[str, Any]) -> "Precision":
        """Takes the fields of `llm.info`."""
        quantized = info.get("quantization") not in (None, "", "none")
        return cls(info["quantization" if quantized else "dtype"], info.get("kv_cache_dtype") or info["dtype"])

    @property
    def bits(self) -> int | None:
        """The nominal size of a weight, which says what is fair to compare. None if it is not 32, 16, 8 or 4."""
        prefixes = {
            32: ("float32", "F32"),
            16: ("bfloat16", "float16", "BF16", "F16"),
            8: ("int8", "Q8"),
            4: ("int4", "Q4", "IQ4"),
        }
        return next((bits for bits, names in prefixes.items() if self.name.startswith(names)), None)


def precision_flag(command: F) -> F:
    help_text = "Run Tailrace at this precision. Repeat the flag for more. Default: what the worker flags say."
    choices = click.Choice(list(_OPTIONS))
    return click.option("--precision", "precisions", multiple=True, type=choices, help=help_text)(command)


def llm_arguments_for_each(precisions: Sequence[str], flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The keyword arguments of `LLM` for each distinct `--precision`, or for the worker flags alone."""
    shared = llm_arguments(flags)
    for precision in precisions:
        for option in ("quantization", _OPTIONS[precision]):
            if option in shared:
                raise click.UsageError(f"--precision {precision} and --{option} both choose the precision; drop one")
    return [shared | {_OPTIONS[precision]: precision} for precision in dict.fromkeys(precisions)] or [shared]

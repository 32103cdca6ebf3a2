"""`tailrace bench dataset`: rows of random token ids."""

import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from tailrace_tools.datasets.rows import MAX_PROMPT_TOKENS, Row
from tailrace_tools.options import FILE_PATH, file_or_stdout
from tailrace_tools.output_files import OutputFile

LengthSampler = Callable[[random.Random], int]


class _LengthDistribution(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "lengths"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> LengthSampler:
        kind, _, rest = str(value).rpartition(":")
        try:
            numbers = [float(part) for part in rest.split(",")]
        except ValueError:
            numbers = []
        if not all(0 <= number < 2**31 for number in numbers):
            numbers = []
        match kind, numbers:
            case "", [count] if count >= 1 and count.is_integer():
                return lambda rng: int(count)
            case "uniform", [least, most] if 1 <= least <= most:
                return lambda rng: rng.randint(int(least), int(most))
            case "normal", [mean, deviation] if mean >= 1:
                return lambda rng: max(round(rng.gauss(mean, deviation)), 1)
            case "lognormal", [median, sigma] if median >= 1 and sigma <= 3:
                return lambda rng: max(round(rng.lognormvariate(math.log(median), sigma)), 1)
        raise click.BadParameter(
            f"{value!r} is not N, uniform:LEAST,MOST, normal:MEAN,DEVIATION or lognormal:MEDIAN,SIGMA", ctx, param
        )


def make_rows(
    count: int,
    inputs: LengthSampler,
    outputs: LengthSampler,
    vocab_size: int,
    prefixes: int = 0,
    prefix_tokens: int = 0,
    seed: int = 0,
) -> Iterator[Row]:
    """Each prompt is one of `prefixes` shared prefixes, picked at random, followed by random tokens of its own."""
    rng = random.Random(seed)
    vocabulary = range(vocab_size)
    shared_prefixes = [rng.choices(vocabulary, k=prefix_tokens) for _ in range(prefixes)] or [[]]
    for number in range(count):
        prefix, length = rng.choice(shared_prefixes), inputs(rng)
        if len(prefix) + length > MAX_PROMPT_TOKENS:
            raise click.UsageError(
                f"a prompt of {len(prefix) + length:,} tokens is past the limit of {MAX_PROMPT_TOKENS:,}"
            )
        yield Row(number, prefix + rng.choices(vocabulary, k=length), outputs(rng))


@click.command()
@click.option("--num-requests", type=click.IntRange(1), default=100, show_default=True)
@click.option(
    "--input-tokens",
    type=_LengthDistribution(),
    default="128",
    show_default=True,
    help="The length of each prompt, not counting its shared prefix.",
)
@click.option("--output-tokens", type=_LengthDistribution(), default="128", show_default=True)
@click.option(
    "--prefix-tokens",
    type=click.IntRange(0, MAX_PROMPT_TOKENS),
    default=0,
    help="Start each prompt with a shared prefix this long.",
)
@click.option("--prefixes", type=click.IntRange(1), help="The number of different shared prefixes. Default: 1.")
@click.option(
    "--vocab-size", type=click.IntRange(1), default=32000, show_default=True, help="Token ids stay below this."
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--output", type=FILE_PATH, callback=file_or_stdout, help="Default: standard output.")
def dataset(
    num_requests: int,
    input_tokens: LengthSampler,
    output_tokens: LengthSampler,
    prefix_tokens: int,
    prefixes: int | None,
    vocab_size: int,
    seed: int,
    output: Path | None,
) -> None:
    """Make a synthetic dataset in trtllm-bench's format.

    Lengths are N, uniform:LEAST,MOST, normal:MEAN,DEVIATION or lognormal:MEDIAN,SIGMA.
    """
    if prefixes and not prefix_tokens:
        raise click.UsageError("--prefixes needs --prefix-tokens")
    with OutputFile(output) as file:
        for row in make_rows(num_requests, input_tokens, output_tokens, vocab_size, prefixes or 1, prefix_tokens, seed):
            if row.task_id == 0:
                file.start_afresh()
            record = {
                "task_id": row.task_id,
                "prompt": None,
                "input_ids": row.content,
                "output_tokens": row.output_tokens,
            }
            file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")

"""`tailrace bench deterministic`: what bit-exact logits cost, and how far logprobs differ without them."""

import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

import click

from tailrace import LLM, SamplingParams
from tailrace_tools.bench.measure import median_ratio, print_table, time_in_turns
from tailrace_tools.bench.serving.load import warm_up
from tailrace_tools.datasets.rows import read_rows
from tailrace_tools.options import DEFAULT_MODEL, FILE_PATH


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--quantization", type=click.Choice(["int8", "int4"]))
@click.option("--dataset", "datasets", required=True, multiple=True, type=FILE_PATH, help="Repeat the flag for more.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def deterministic(model: str, quantization: str | None, datasets: tuple[Path, ...], rounds: int) -> None:
    """Compare a deterministic worker with a default one. A dataset's rows are all sent at once.

    The gap is the largest difference between a sampled token's logprob, and that of the same token in a prompt.
    """
    rows_of = {path.name: read_rows(path) for path in datasets}
    load, lines = partial(LLM, model, quantization=quantization, skip_tokenizer_init=True), []
    with load() as default, load(deterministic=True) as exact:
        workers = {"default": default, "deterministic": exact}
        for llm in workers.values():
            warm_up(llm, 4)
        for name, rows in rows_of.items():
            prompts = [row.prompt(default.info.vocab_size) for row in rows]
            params = [SamplingParams(max_tokens=row.output_tokens, ignore_eos=True) for row in rows]
            times = time_in_turns({key: partial(_run, llm, prompts, params) for key, llm in workers.items()}, rounds)
            speeds = [f"{sum(row.output_tokens for row in rows) / median(each):.1f}" for each in times.values()]
            lines.append([name, *speeds, f"{100 * median_ratio(times['default'], times['deterministic']):.0f}%"])
        gaps = [[name, f"{_largest_gap(llm):.2g}"] for name, llm in workers.items()]
    print_table("Output tokens per second", ["dataset", *workers, "share"], lines)
    print_table("Logprobs as sampled and as scored", ["worker", "largest gap"], gaps)


def _run(llm: LLM, prompts: list[str | Sequence[int]], params: list[SamplingParams]) -> None:
    llm.generate(prompts, params, use_tqdm=False, cache_salt=secrets.token_hex(8))


def _largest_gap(llm: LLM) -> float:
    """Over 8 outputs of 64 tokens, sampled in one batch and scored one at a time."""
    sampled = llm.generate([1], SamplingParams(n=8, max_tokens=64, temperature=1, seed=0, ignore_eos=True, logprobs=0))
    gaps = []
    for output in sampled.outputs:
        scored = llm.generate([1, *output.token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0)).outputs[0]
        assert output.logprob_tensors and scored.prompt_logprob_tensors
        gaps.append((output.logprob_tensors.logprobs - scored.prompt_logprob_tensors.logprobs[:64]).abs().max().item())
    return max(gaps)

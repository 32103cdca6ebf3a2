"""`tailrace bench scoring`: few-shot multiple choice through lm-evaluation-harness, against its `hf` back end."""

import importlib.util
import random
from functools import partial
from statistics import median
from typing import Any

import click

from tailrace import LLM
from tailrace_rpc.control import methods
from tailrace_rpc.v1.control_pb2 import ResetPrefixCacheRequest
from tailrace_tools.bench.measure import median_ratio, print_table, time_in_turns, verdict
from tailrace_tools.options import DEFAULT_MODEL

_WORDS = "water wheel mill stream stone grain bridge valley river gate flows turns under beside slowly the a of and"


def _questions(count: int, shots: int) -> list[tuple[str, str]]:
    """Four (context, continuation) pairs for each question, one for each choice.

    Each question has few-shot examples of its own, so only its four choices share a prefix.
    """
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(least, most)))

    pairs = []
    for _ in range(count):
        context = "".join(f"Question: {words(15, 35)}?\nAnswer: {words(3, 9)}\n\n" for _ in range(shots))
        context += f"Question: {words(15, 35)}?\nAnswer:"
        pairs += [(context, f" {words(3, 9)}") for _ in range(4)]
    return pairs


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--questions", type=click.IntRange(1), default=8, show_default=True)
@click.option("--shots", type=click.IntRange(0), default=5, show_default=True)
@click.option("--batch-size", "sizes", multiple=True, type=click.IntRange(1), default=[1, 4, 16], show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def scoring(model: str, questions: int, shots: int, sizes: tuple[int, ...], rounds: int) -> None:
    """Time multiple-choice scoring in lm-evaluation-harness, against its hf back end at each batch size."""
    if not all(map(importlib.util.find_spec, ("lm_eval", "accelerate"))):
        raise click.UsageError("this needs the harness and its hf back end: pip install 'lm-eval[hf]'")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from tailrace.lm_eval import TailraceLM

    requests = [Instance("loglikelihood", {}, pair, 0) for pair in _questions(questions, shots)]
    scores: dict[str, list[float]] = {}
    with LLM(model) as llm:
        first = HFLM(model, device=llm.info.device, dtype=llm.info.dtype)
        models = {f"hf, batch {size}": HFLM(first.model, tokenizer=first.tokenizer, batch_size=size) for size in sizes}
        models = {"tailrace": TailraceLM(llm), **models}

        def run(name: str, instances: list[Any]) -> None:
            llm._proxy.channel.call(methods.RESET_PREFIX_CACHE, ResetPrefixCacheRequest())
            scores[name] = [likelihood for likelihood, _ in models[name].loglikelihood(instances, disable_tqdm=True)]

        time_in_turns({name: partial(run, name, requests[:4]) for name in models}, 1)  # A warm-up.
        times = time_in_turns({name: partial(run, name, requests) for name in models}, rounds)
    lines = [[name, f"{questions / median(each):.2f}"] for name, each in times.items()]
    ours = times.pop("tailrace")
    best = min(times, key=lambda name: median(times[name]))
    gain = median_ratio(times[best], ours)
    error = max(abs(a - b) for a, b in zip(scores[best], scores["tailrace"], strict=True))
    lines[0] += [f"{gain:.2f}x", *verdict(gain, 2, at_least=True), f"{error:.1g}"]
    print_table(f"{shots}-shot scoring", ["", "questions/s", "of the best", "target", "", "largest difference"], lines)

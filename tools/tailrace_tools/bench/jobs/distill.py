"""`tailrace bench distill`: top-k prompt logprobs against plain transformers, and the caller's memory."""

import itertools
import random
import secrets
from statistics import median

import click

from tailrace import LLM, LogprobTensors, RequestError, RequestOutput, SamplingParams
from tailrace_executor.memory import resident_memory
from tailrace_tools.bench.measure import median_ratio, print_table, time_in_turns, verdict
from tailrace_tools.bench.null_engine import NULL_ENGINE
from tailrace_tools.options import DEFAULT_MODEL


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option(
    "--documents", type=click.IntRange(1), default=4, show_default=True, help="Documents in each timed round."
)
@click.option("--tokens", type=click.IntRange(2), default=1024, show_default=True, help="Tokens in each document.")
@click.option("--top-k", "top", type=click.IntRange(1, 256), default=64, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--long-run",
    type=click.IntRange(10),
    default=10_000,
    show_default=True,
    help="Documents in the run that measures the caller's memory.",
)
def distill(model: str, documents: int, tokens: int, top: int, rounds: int, long_run: int) -> None:
    """Time a teacher's top-k logprobs, and watch the caller's memory over many documents."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=top)
    _measure_memory(params, tokens, long_run)
    _measure_speed(model, params, documents, tokens, rounds)


def _logprob_tensors(result: RequestOutput | RequestError) -> LogprobTensors:
    if isinstance(result, RequestError):
        raise result
    scored = result.outputs[0].prompt_logprob_tensors
    assert scored
    return scored


def _measure_memory(params: SamplingParams, tokens: int, count: int) -> None:
    """Uses the null engine, so that a long run is quick. The caller gets results of the same shape as from a model."""
    resident_mib: dict[int, float] = {}
    with LLM("none", engine=NULL_ENGINE, skip_tokenizer_init=True) as llm:
        results = llm.generate_iter(itertools.repeat(list(range(tokens))), params)
        for number, result in enumerate(itertools.islice(results, count), 1):
            _logprob_tensors(result)
            if number in (count // 10, count // 2, count):
                resident_mib[number] = resident_memory() / 2**20
        results.close()
    print_table(
        "The caller's resident memory",
        ["documents", "MiB"],
        [[str(n), f"{mib:.0f}"] for n, mib in resident_mib.items()],
    )


def _measure_speed(model: str, params: SamplingParams, count: int, tokens: int, rounds: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    values: dict[str, list[torch.Tensor]] = {}
    with LLM(model, skip_tokenizer_init=True) as llm:
        module = AutoModelForCausalLM.from_pretrained(model, dtype=llm.info.dtype).to(llm.info.device)
        documents = [random.Random(seed).choices(range(llm.info.vocab_size), k=tokens) for seed in range(count)]

        def ours() -> None:
            results = llm.generate_iter(documents, params, cache_salt=secrets.token_hex(8))
            values["ours"] = [_logprob_tensors(result).top_logprobs for result in results]

        def theirs() -> None:
            with torch.inference_mode():
                logits = (
                    module(torch.tensor([ids], device=module.device), use_cache=False).logits for ids in documents
                )
                values["theirs"] = [
                    each[0].float().log_softmax(-1).topk(params.prompt_logprobs).values.cpu() for each in logits
                ]

        calls = {"tailrace": ours, "transformers": theirs}
        time_in_turns(calls, 1)  # A warm-up.
        times = time_in_turns(calls, rounds)
    cost = median_ratio(times["tailrace"], times["transformers"])
    error = (torch.stack(values["ours"]) - torch.stack(values["theirs"])).abs().max()
    lines = [[name, f"{count * tokens / median(each):.0f}"] for name, each in times.items()]
    lines[0] += [f"{cost:.2f}x", *verdict(cost, 1.15, at_least=False), f"{error:.1g}"]
    print_table("Top-k prompt logprobs", ["", "tokens/s", "time", "target", "", "largest difference"], lines)

"""`tailrace bench transfer`: the data plane against its libraries, and a handoff against computing the prompt."""

import importlib.util
import random
from pathlib import Path
from statistics import median
from typing import Any

import click

from tailrace import LLM, DisaggregatedParams, SamplingParams
from tailrace_tools.bench.measure import print_table, ratio, scratch_key, seconds, verdict
from tailrace_tools.options import DEFAULT_MODEL


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option(
    "--transfer-backend", "backends", multiple=True, type=click.Choice(["torch", "ucx"]), help="Default: all installed."
)
@click.option("--mib", multiple=True, type=click.IntRange(1), default=[16, 256], show_default=True)
@click.option("--prompt-tokens", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Tensors take five times as many.")
def transfer(model: str, backends: tuple[str, ...], mib: tuple[int, ...], prompt_tokens: int, rounds: int) -> None:
    """Time tensors between two processes, and a prompt's KV blocks between two workers."""
    installed = ("torch", "ucx") if importlib.util.find_spec("nixl_cu13") else ("torch",)
    if missing := set(backends) - set(installed):
        raise click.UsageError(f"--transfer-backend {missing.pop()} needs NIXL: pip install 'tailrace[ucx]'")
    backends = backends or installed
    with scratch_key() as key_file:
        lines = [line for backend in backends for line in _tensors(backend, key_file, mib, 5 * rounds)]
        header = ["back end", "MiB", "bare, GB/s", "DataPlane, GB/s", "share", "target", ""]
        print_table("Getting a tensor from a peer", header, lines)
        lines = [_handoff(backend, key_file, model, prompt_tokens, rounds) for backend in backends]
        header = ["back end", "MiB", "handoff, ms", "computing, ms", "share", "target", ""]
        print_table(f"The first token of a prompt of {prompt_tokens} tokens", header, lines)


def _tensors(backend: str, key_file: Path, mib: tuple[int, ...], rounds: int) -> list[list[str]]:
    """Both receive into the same warm memory, in turns."""
    import torch

    from tailrace_executor.transfer import DataPlane
    from tailrace_tools.bench.datapath.bare_links import Bare, pattern, start_peer

    sizes, lines = [each << 20 for each in mib], []
    memory = torch.zeros(max(sizes), dtype=torch.uint8)
    with start_peer(backend, key_file, sizes) as peer, DataPlane(backend, key_file=key_file) as plane:
        bare = Bare(backend, key_file.parent, 1, memory)

        def get(size: int) -> float:
            return seconds(plane.get, str(size), [size], torch.uint8, peer, out=memory[:size])

        for size in sizes:
            for fetch in (bare.fetch, get):
                memory.zero_()
                fetch(size)
                if not torch.equal(memory[:size], pattern(size)):
                    raise click.ClickException(f"{size} bytes did not arrive whole on {backend}")
            pairs = [(bare.fetch(size), get(size)) for _ in range(rounds)]
            rates = [f"{size / median(times) / 1e9:.2f}" for times in zip(*pairs, strict=True)]
            share = 100 * ratio(*zip(*pairs, strict=True))
            lines.append(
                [backend, str(size >> 20), *rates, f"{share:.0f}%", *verdict(share, 80, at_least=True, unit="%")]
            )
    return lines


def _handoff(backend: str, key_file: Path, model: str, tokens: int, rounds: int) -> list[str]:
    """Each time is that of a whole request for one token, as the caller sees it."""
    options: dict[str, Any] = {"key_file": key_file, "transfer_backend": backend, "skip_tokenizer_init": True}
    one, pairs = SamplingParams(max_tokens=1), []
    with LLM(model, **options) as context, LLM(model, **options) as generation:
        for number in range(rounds + 1):
            prompt = random.Random(number).choices(range(context.info.vocab_size), k=tokens)
            first = context.generate(prompt, one, disaggregated_params=DisaggregatedParams("context_only"))
            split = first.outputs[0].disaggregated_params
            assert split
            split.request_type = "generation_only"
            handoff = seconds(generation.generate, prompt, one, disaggregated_params=split)
            pairs.append((handoff, seconds(generation.generate, prompt, one, cache_salt="again")))
        size = generation.get_totals()["kvTransferBytes"] / len(pairs)
    del pairs[0]  # The workers met in it.
    times = [f"{1000 * median(each):.0f}" for each in zip(*pairs, strict=True)]
    share = 100 * ratio(*zip(*pairs, strict=True))
    return [backend, f"{size / 2**20:.0f}", *times, f"{share:.1f}%", *verdict(share, 10, at_least=False, unit="%")]

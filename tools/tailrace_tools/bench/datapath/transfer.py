"""`tailrace bench transfer`: `DataPlane` against bare gloo or NIXL, and a KV handoff against a prefill."""

import importlib.util
import random
from pathlib import Path
from statistics import median
from typing import Any

import click

from tailrace import LLM, DisaggregatedParams, SamplingParams
from tailrace_tools.bench.measure import median_ratio, print_table, scratch_key, time_call, verdict
from tailrace_tools.options import DEFAULT_MODEL


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option(
    "--transfer-backend", "backends", multiple=True, type=click.Choice(["torch", "ucx"]), help="Default: all installed."
)
@click.option(
    "--mib", multiple=True, type=click.IntRange(1), default=[16, 256], show_default=True, help="Tensor sizes."
)
@click.option("--prompt-tokens", type=click.IntRange(1), default=1000, show_default=True)
@click.option(
    "--rounds",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="Timed KV handoffs. Each tensor is timed five times as often.",
)
def transfer(model: str, backends: tuple[str, ...], mib: tuple[int, ...], prompt_tokens: int, rounds: int) -> None:
    """Time moving tensors between two processes, and a prompt's KV blocks between two workers."""
    installed = ("torch", "ucx") if importlib.util.find_spec("nixl_cu13") else ("torch",)
    if missing := set(backends) - set(installed):
        raise click.UsageError(f"--transfer-backend {missing.pop()} needs NIXL: pip install 'tailrace[ucx]'")
    backends = backends or installed
    with scratch_key() as key_file:
        lines = [line for backend in backends for line in _time_tensors(backend, key_file, mib, 5 * rounds)]
        header = ["back end", "MiB", "bare, GB/s", "DataPlane, GB/s", "share", "target", ""]
        print_table("Getting a tensor from a peer", header, lines)
        lines = [_time_handoff(backend, key_file, model, prompt_tokens, rounds) for backend in backends]
        header = ["back end", "MiB", "handoff, ms", "computing, ms", "share", "target", ""]
        print_table(f"The first token of a prompt of {prompt_tokens} tokens", header, lines)


def _time_tensors(backend: str, key_file: Path, mib: tuple[int, ...], rounds: int) -> list[list[str]]:
    """A table row for each size. The bare library and `DataPlane` take turns, and receive into the same warm memory."""
    import torch

    from tailrace_executor.transfer import DataPlane
    from tailrace_tools.bench.datapath.bare_links import BareConnection, pattern, start_peer

    sizes = [each << 20 for each in mib]
    lines = []
    memory = torch.zeros(max(sizes), dtype=torch.uint8)
    with start_peer(backend, key_file, sizes) as peer, DataPlane(backend, key_file=key_file) as plane:
        bare = BareConnection(backend, key_file.parent, 1, memory)

        def get(size: int) -> float:
            return time_call(plane.get, str(size), [size], torch.uint8, peer, out=memory[:size])

        for size in sizes:
            for fetch in (bare.fetch, get):
                memory.zero_()
                fetch(size)
                if not torch.equal(memory[:size], pattern(size)):
                    raise click.ClickException(f"{size} bytes did not arrive whole on {backend}")
            pairs = [(bare.fetch(size), get(size)) for _ in range(rounds)]
            bare_times, plane_times = zip(*pairs, strict=True)
            rates = [f"{size / median(times) / 1e9:.2f}" for times in (bare_times, plane_times)]
            share = 100 * median_ratio(bare_times, plane_times)
            lines.append(
                [backend, str(size >> 20), *rates, f"{share:.0f}%", *verdict(share, 80, at_least=True, unit="%")]
            )
    return lines


def _time_handoff(backend: str, key_file: Path, model: str, tokens: int, rounds: int) -> list[str]:
    """A table row that compares pulling a prompt's KV blocks from a context worker with computing them.

    Both times are those of a whole one-token request to the generation worker, as the caller sees it.
    """
    options: dict[str, Any] = {"key_file": key_file, "transfer_backend": backend, "skip_tokenizer_init": True}
    one_token = SamplingParams(max_tokens=1)
    handoff_times, prefill_times = [], []
    with LLM(model, **options) as context, LLM(model, **options) as generation:
        for number in range(rounds + 1):
            prompt = random.Random(number).choices(range(context.info.vocab_size), k=tokens)
            first = context.generate(prompt, one_token, disaggregated_params=DisaggregatedParams("context_only"))
            disaggregated = first.outputs[0].disaggregated_params
            assert disaggregated
            disaggregated.request_type = "generation_only"
            handoff_times.append(time_call(generation.generate, prompt, one_token, disaggregated_params=disaggregated))
            # The salt keeps this request from reusing the blocks that were just pulled.
            prefill_times.append(time_call(generation.generate, prompt, one_token, cache_salt="again"))
        size = generation.get_totals()["kvTransferBytes"] / len(handoff_times)
    del handoff_times[0], prefill_times[0]  # The first round includes opening the link between the workers.
    times = [f"{1000 * median(each):.0f}" for each in (handoff_times, prefill_times)]
    share = 100 * median_ratio(handoff_times, prefill_times)
    return [backend, f"{size / 2**20:.0f}", *times, f"{share:.1f}%", *verdict(share, 10, at_least=False, unit="%")]

"""`tailrace bench adapters`: what LoRA adapters cost in throughput."""

import json
import secrets
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import click

from tailrace import LLM, LoRARequest, SamplingParams
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_tools.bench.measure import median_ratio, print_table, time_in_turns, verdict
from tailrace_tools.bench.serving.load import warm_up
from tailrace_tools.datasets.rows import read_rows
from tailrace_tools.options import DEFAULT_MODEL, FILE_PATH


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--dataset", required=True, type=FILE_PATH, help="A dataset, whose rows are all sent at once.")
@click.option("--adapters", "count", type=click.IntRange(1), default=4, show_default=True)
@click.option("--rank", type=click.IntRange(1), default=16, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def adapters(model: str, dataset: Path, count: int, rank: int, rounds: int) -> None:
    """Compare throughput with LoRA adapters against the base model's.

    The rows take the adapters in turn. Each adapter has random float32 weights on every linear layer.
    """
    rows = read_rows(dataset)
    params = [SamplingParams(max_tokens=row.output_tokens, ignore_eos=True) for row in rows]
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(model, enable_lora=False) as without_lora,
        LLM(model, lora_config={"max_lora_rank": rank, "max_loras": count}) as llm,
    ):
        prompts = [row.prompt(llm.info.vocab_size) for row in rows]
        lora_requests = _write_adapters(model, Path(folder), count, rank)
        llm.generate([[0]] * count, use_tqdm=False, lora_request=lora_requests)  # Loads them before timing.
        warm_up(without_lora, 4)

        def run(worker: LLM, chosen: list[LoRARequest] | None) -> None:
            worker.generate(prompts, params, use_tqdm=False, lora_request=chosen, cache_salt=secrets.token_hex(8))

        per_row = [lora_requests[number % count] for number in range(len(rows))]
        with_adapters = f"{count} adapters of rank {rank}"
        calls = {
            "enable_lora=False": partial(run, without_lora, None),
            "adapters loaded, none used": partial(run, llm, None),
            with_adapters: partial(run, llm, per_row),
        }
        times = time_in_turns(calls, rounds)
    tokens = sum(row.output_tokens for row in rows)
    base = times["enable_lora=False"]
    lines = [
        [name, f"{tokens / median(each):.1f}", f"{100 * median_ratio(base, each):.0f}%"] for name, each in times.items()
    ]
    lines[2] += verdict(100 * median_ratio(base, times[with_adapters]), 80, at_least=True, unit="%")
    print_table("Output tokens per second", ["", "median", "share", "target", ""], lines)


def _write_adapters(model: str, folder: Path, count: int, rank: int) -> list[LoRARequest]:
    import torch
    from safetensors.torch import save_file

    from tailrace_executor.engine.model.checkpoint import Checkpoint

    linears = Checkpoint(WorkerConfig(model=model)).adaptable_linears()
    lora_requests = []
    for number in range(count):
        path = folder / str(number)
        path.mkdir()
        (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
        tensors = {
            f"base_model.model.{name}.lora_{side}.weight": 0.02 * torch.randn(shape)
            for name, (outputs, inputs) in linears.items()
            for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        }
        save_file(tensors, path / "adapter_model.safetensors")
        lora_requests.append(LoRARequest(path.name, number, path))
    return lora_requests

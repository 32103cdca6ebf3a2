"""`tailrace bench accuracy`: each precision's KL divergence from float32."""

import tempfile
from pathlib import Path
from typing import Any

import click

from tailrace import LLM
from tailrace_rpc.gguf.location import is_gguf
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_tools.bench.accuracy.text import text_flag, token_windows
from tailrace_tools.bench.gguf_file import READ_ERRORS, label_files
from tailrace_tools.bench.measure import print_table
from tailrace_tools.bench.precision import Precision, llm_arguments_for_each, precision_flag
from tailrace_tools.options import DEFAULT_MODEL, config_from_flags, keep_earlier_trace, worker_flags


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@precision_flag
@text_flag
@click.option(
    "--gguf",
    "ggufs",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Also measure the weights of this GGUF file of the model. Repeat the flag for more.",
)
@worker_flags
def accuracy(model: str, precisions: tuple[str, ...], text: str, ggufs: tuple[str, ...], **flags: Any) -> None:
    """Measure how far each precision's predictions are from those of transformers in float32."""
    config = config_from_flags(model, flags)
    variants = llm_arguments_for_each(precisions, flags)
    keep_earlier_trace(flags)
    report_accuracy(config, variants, label_files(ggufs), text)


def report_accuracy(
    config: WorkerConfig, variants: list[dict[str, Any]], ggufs: dict[str, str], text: str
) -> tuple[list[float], dict[str, float]]:
    """Prints a table. Returns the mean KL of each variant of `LLM`'s arguments, and of each GGUF file by its label."""
    from tailrace_tools.bench.accuracy.divergence import Divergence, Reference

    if is_gguf(config.model):
        raise click.ClickException("the reference needs the original model: name it with --model, the file with --gguf")
    lines: list[list[str]] = []
    ours: list[float] = []
    theirs: dict[str, float] = {}
    notes: list[str] = []

    def add_line(engine: str, precision: Precision, found: Divergence) -> float:
        figures = [format_kl(found.mean_kl), f"{found.same_top_token:.1%}"]
        lines.append([engine, precision.name, precision.kv_cache, *figures])
        return found.mean_kl

    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(config, token_windows(text, config), Path(folder))
        for arguments in variants:
            with LLM(config.model, **arguments) as llm:
                precision = Precision.of_worker(vars(llm.info))
                ours.append(add_line("tailrace", precision, reference.divergence_of_worker(llm)))
        for path, label in ggufs.items():
            try:
                theirs[label] = add_line("GGUF weights", Precision(label), reference.divergence_of_gguf(path))
            except READ_ERRORS as error:
                notes.append(f"No KL divergence for {path}: {error}")
    title = f"Divergence from transformers in float32, on {reference.tokens:,} tokens"
    print_table(title, ["", "precision", "KV cache", "mean KL", "same top token"], lines)
    if theirs:
        click.echo("GGUF weights are dequantized and run in float32. An engine that rounds activations diverges more.")
    for note in notes:
        click.echo(note)
    return ours, theirs


def format_kl(value: float) -> str:
    return f"{value:.5f}" if value >= 1e-5 else f"{value:.0e}"

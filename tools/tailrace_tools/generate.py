"""`tailrace generate`: streams the reply to one prompt, or runs a file of prompts."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from tailrace import RequestOutput
from tailrace_tools.batch.job import run_job
from tailrace_tools.options import (
    FILE_PATH,
    check_connect_flags,
    file_or_stdout,
    model_flags,
    open_llm,
    sampling_flags,
    sampling_from_flags,
    worker_flags,
)
from tailrace_tools.output_files import check_output_paths, is_stream
from tailrace_tools.prompts import processor_kwargs_flag, submit_prompt


@click.command()
@click.argument("prompt", required=False)
@model_flags
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@click.option(
    "--image", "images", multiple=True, metavar="PATH|URL", help="An image for PROMPT. Repeat the flag for more."
)
@processor_kwargs_flag
@click.option(
    "--input",
    "source",
    type=FILE_PATH,
    help="Run a file of prompts instead: JSON Lines with prompt, messages or input_ids.",
)
@click.option(
    "--output",
    type=FILE_PATH,
    callback=file_or_stdout,
    help="A JSON Lines file for --input's results. An earlier one is kept as FILE.1. Default: standard output.",
)
@click.option("--resume", is_flag=True, help="Add to --output, and run only the rows that have not finished.")
@sampling_flags(max_tokens=256)
@worker_flags
def generate(
    prompt: str | None,
    raw: bool,
    images: tuple[str, ...],
    mm_processor_kwargs: dict[str, Any],
    source: Path | None,
    output: Path | None,
    resume: bool,
    **flags: Any,
) -> None:
    """Stream a reply to PROMPT (- reads it from standard input), or run a file of prompts.

    The reply goes to standard output, and the timing line to standard error.
    """
    if (prompt is None) == (source is None) or (output and not source):
        raise click.UsageError("give either PROMPT, or --input FILE and perhaps --output FILE")
    if images and source:
        raise click.UsageError("--image goes with PROMPT; a row of --input names its images in media_paths")
    if resume and (output is None or is_stream(output)):
        raise click.UsageError("--resume reads the earlier results, so it needs --output with a regular file")
    check_connect_flags(flags)
    params = sampling_from_flags(flags)
    if source:
        check_output_paths(source, output, flags["trace"] and Path(flags["trace"]).expanduser())
        run_job(
            partial(open_llm, flags),
            source,
            output,
            params,
            raw=raw,
            resume=resume,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return
    text = sys.stdin.read() if prompt == "-" else prompt or ""
    with open_llm(flags) as llm:
        began, chat = time.perf_counter(), llm.info.has_chat_template and not raw
        _stream(
            submit_prompt(
                llm, text, images, params, chat=chat, mm_processor_kwargs=mm_processor_kwargs, streaming=True
            ),
            began,
        )


def _stream(steps: RequestOutput, began: float) -> None:
    arrivals = []  # For each streamed step: the seconds so far, and the tokens so far.
    for step in steps:
        arrivals.append((time.perf_counter() - began, step.outputs[0].length))
        click.echo(step.outputs[0].text_diff, nl=False)
    click.echo()
    first, first_tokens = arrivals[0]
    last, tokens = arrivals[-1]
    # The rate leaves out the time to the first token, unless all tokens came in the first step.
    rate = (tokens - first_tokens) / (last - first) if tokens > first_tokens else tokens / last
    click.echo(f"[{tokens} tokens, time to first token {first * 1000:.0f} ms, {rate:.1f} tokens/s]", err=True)

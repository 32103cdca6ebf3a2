"""`tailrace generate`: streams the reply to one prompt, or runs a file of prompts."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import click

from tailrace import LLM, EngineDeadError, LoRARequest, RequestError, RequestOutput, SamplingParams
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.driver import Tally, check_output_paths, exit_on_problems, run_rows
from tailrace_tools.options import DEFAULT_MODEL, FILE_PATH, start_llm, worker_flags


@click.command()
@click.argument("prompt", required=False)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A Hugging Face model name, or a folder.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@click.option(
    "--input", "source", type=FILE_PATH, help="Run a file of prompts instead: JSON Lines with prompt or input_ids."
)
@click.option("--output", type=FILE_PATH, help="A JSON Lines file for --input's results. Default: standard output.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), default=256, show_default=True)
@click.option("--temperature", type=float, help="Sample at this temperature. Default: greedy decoding.")
@click.option("--top-k", type=int)
@click.option("--top-p", type=float)
@click.option("--seed", type=int)
@worker_flags
def generate(prompt: str | None, model: str, raw: bool, source: Path | None, output: Path | None, **flags: Any) -> None:
    """Stream a reply to PROMPT (- reads it from standard input), or run a file of prompts.

    The reply goes to standard output, and the timing line to standard error.
    """
    if (prompt is None) == (source is None) or (output and not source):
        raise click.UsageError("give either PROMPT, or --input FILE and perhaps --output FILE")
    params = SamplingParams(**{name: flags[name] for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")})
    if source is None:
        text = sys.stdin.read() if prompt == "-" else prompt
        with start_llm(model, flags) as llm:
            _stream(llm, text, params, chat=llm.info.has_chat_template and not raw)
        return
    check_output_paths(source, output)
    rows = read_rows(source, output_tokens=params.max_tokens)
    with (
        start_llm(model, flags) as llm,
        click.open_file(output or "-", "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        tally = _run_file(llm, rows, params, file, chat=llm.info.has_chat_template and not raw)
    exit_on_problems(tally.problems, tally.interrupted)


def _submit(
    llm: LLM, prompt: Any, params: SamplingParams, adapter: LoRARequest | None, *, chat: bool, streaming: bool
) -> RequestOutput:
    if chat and isinstance(prompt, str):
        return llm.chat_async([{"role": "user", "content": prompt}], params, lora_request=adapter, streaming=streaming)
    return llm.generate_async(prompt, params, lora_request=adapter, streaming=streaming)


def _stream(llm: LLM, prompt: str | None, params: SamplingParams, *, chat: bool) -> None:
    began = time.perf_counter()
    arrivals = []  # For each streamed step: the seconds so far, and the tokens so far.
    for step in _submit(llm, prompt, params, None, chat=chat, streaming=True):
        arrivals.append((time.perf_counter() - began, step.outputs[0].length))
        click.echo(step.outputs[0].text_diff, nl=False)
    click.echo()
    first, first_tokens = arrivals[0]
    last, tokens = arrivals[-1]
    # The rate leaves out the time to the first token, unless all tokens came in the first step.
    rate = (tokens - first_tokens) / (last - first) if tokens > first_tokens else tokens / last
    click.echo(f"[{tokens} tokens, time to first token {first * 1000:.0f} ms, {rate:.1f} tokens/s]", err=True)


def _run_file(llm: LLM, rows: list[Row], params: SamplingParams, file: IO[str], *, chat: bool) -> Tally:
    info = llm.info

    def write(row: Row, **fields: Any) -> None:
        shown = {"prompt": row.content} if isinstance(row.content, str) else {}
        file.write(json.dumps({"task_id": row.task_id, **shown, **fields}, ensure_ascii=False) + "\n")
        file.flush()

    async def run_row(row: Row, start: float) -> None:
        row_params = replace(params, max_tokens=row.output_tokens)
        try:
            prompt = row.prompt(info.vocab_size)
            result = await _submit(llm, prompt, row_params, row.lora_request, chat=chat, streaming=False)
            (output,) = result.outputs
        except (RequestError, EngineDeadError) as error:
            write(row, error=str(error))
            raise
        write(row, text=output.text, output_ids=output.token_ids, finish_reason=output.finish_reason)

    return run_rows(llm, rows, run_row, concurrency=4 * info.limits["max_batch_size"])

"""Runs a file of prompts. Each result is written as soon as its row finishes, so none is lost however the job ends."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from tailrace import LLM, EngineDeadError, RequestError, RequestOutput, SamplingParams
from tailrace_tools.batch.inputs import JobRow, read_job_rows
from tailrace_tools.batch.pacing import Pacer
from tailrace_tools.batch.results import Progress, prepare_to_append, read_progress, result_line
from tailrace_tools.driver import Tally, exit_on_problems, run_rows
from tailrace_tools.output_files import OutputFile
from tailrace_tools.prompts import submit_prompt

# A user could expect these fields of a row to change its result.
_OPTION_NAMES = {
    *(field.name for field in dataclasses.fields(SamplingParams)),
    "messages",
    "model",
    "tools",
    "weight_version",
}


def run_job(
    open_llm: Callable[[], LLM],
    source: Path,
    target: Path | None,
    params: SamplingParams,
    *,
    raw: bool,
    resume: bool,
    mm_processor_kwargs: dict[str, Any],
) -> None:
    """All that can be checked is checked before the model loads, and the output changes only after it has."""
    assert params.max_tokens
    rows = read_job_rows(source, params.max_tokens)
    _note_fields(rows)
    with OutputFile(target) as output:
        progress = None
        if resume:
            assert output.path
            progress = read_progress(output.path, rows)
            _note_progress(progress, len(rows), output.name)
            if not (rows := progress.remaining):
                prepare_to_append(output, progress)
                return
        with open_llm() as llm:
            if progress:
                prepare_to_append(output, progress)
            else:
                output.start_afresh()
            tally = _run(llm, rows, params, mm_processor_kwargs, output, chat=llm.info.has_chat_template and not raw)
    if tally.problems and output.path:
        _note(f"The finished rows are in {output.name}. Run the job with --resume to do the rest.")
    exit_on_problems(tally.problems, tally.interrupted)


def _run(
    llm: LLM,
    rows: Sequence[JobRow],
    params: SamplingParams,
    mm_processor_kwargs: dict[str, Any],
    output: OutputFile,
    *,
    chat: bool,
) -> Tally:
    info, pacer = llm.info, Pacer()

    def submit(row: JobRow) -> RequestOutput:
        row_params = dataclasses.replace(params, max_tokens=row.output_tokens)
        options: dict[str, Any] = {"lora_request": row.lora_request, "mm_processor_kwargs": mm_processor_kwargs}
        if row.messages:
            return llm.chat_async(row.messages, row_params, **options)
        return submit_prompt(llm, row.prompt(info.vocab_size), row.media_paths, row_params, chat=chat, **options)

    async def attempt(row: JobRow) -> None:
        result = submit(row)
        try:
            await result
        except asyncio.CancelledError:  # By Ctrl-C. The row may have finished while we were writing others.
            if result.aborted() or not result.finished or result.outputs[0].finish_reason not in ("stop", "length"):
                raise
        (done,) = result.outputs
        fields: dict[str, Any] = {"text": done.text, "output_ids": done.token_ids, "finish_reason": done.finish_reason}
        # A row's own field of this name keeps its name and value, since `--resume` compares it with the input.
        if result.weight_version and "weight_version" not in row.copied:
            fields["weight_version"] = result.weight_version
        output.write(result_line(row, **fields))

    async def run_row(row: JobRow, start: float) -> None:
        try:
            await pacer.run(partial(attempt, row))
        except (RequestError, EngineDeadError) as error:
            output.write(result_line(row, error=str(error)))
            raise

    return run_rows(llm, rows, run_row, concurrency=4 * info.limits["max_batch_size"])


def _note_fields(rows: Sequence[JobRow]) -> None:
    names = {name for row in rows for name in row.copied if not (name == "messages" and row.messages)}
    if unused := sorted(names & _OPTION_NAMES):
        _note(f"These fields are copied to the output, and do not affect the results: {', '.join(unused)}.")
    if renamed := sorted({each for row in rows for each in row.renamed}):
        _note(f"The output has fields of its own with these names, so it copies {', '.join(renamed)}.")


def _note_progress(progress: Progress, total: int, name: str) -> None:
    retries = f" Failed rows run again ({len(progress.failed_lines)})." if progress.failed_lines else ""
    _note(f"{total - len(progress.remaining)} of {total} rows are already in {name}.{retries}")
    if progress.num_strays:
        _note(f"Its results for rows that are no longer in the input stay there ({progress.num_strays}).")


def _note(text: str) -> None:
    click.echo(text, err=True)

"""`tailrace bench images`: questions about an image, beside transformers' `generate`."""

import io
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np
from PIL import Image

from tailrace import LLM, SamplingParams
from tailrace_rpc.images.reading import open_file, to_rgb
from tailrace_tools.bench.measure import median_ratio, print_table, verdict
from tailrace_tools.options import FILE_PATH
from tailrace_tools.prompts import processor_kwargs_flag, user_turn

_QUESTIONS = ("Describe this image in detail.", "Which colours does it have?")


class _Reply(NamedTuple):
    first_token: float  # Seconds from the file's bytes and the question.
    last_token: float
    token_ids: list[int]


class _Round(NamedTuple):
    """All are in seconds."""

    first_token: float
    each_further_token: float
    second_question: float


_Ask = Callable[[bytes, str, int], _Reply]  # It takes an image's file, a question, and a count of tokens.


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", show_default=True)
@click.option("--image", "path", type=FILE_PATH, help="Default: a generated one of 1600 by 1200 pixels.")
@processor_kwargs_flag
@click.option(
    "--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="float32", show_default=True
)
@click.option("--device", default="auto", show_default=True)
@click.option("--max-tokens", type=click.IntRange(2), default=64, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def images(
    model: str,
    path: Path | None,
    mm_processor_kwargs: dict[str, Any],
    dtype: str,
    device: str,
    max_tokens: int,
    rounds: int,
) -> None:
    """Compare two questions about one image with transformers' generate.

    Both sides start from a JPEG file's bytes, and have the same processor, precision and threads. transformers uses
    sdpa, and computes the second question afresh. Each round changes a corner of the image, so as to hit no cache.
    """
    try:
        image = to_rgb(open_file(path.read_bytes())) if path else _random_colours(0).resize((1600, 1200))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--image") from None
    warm_up, *files = (_with_new_corner(image, seed) for seed in range(rounds + 1))
    with LLM(model, dtype=dtype, device=device) as llm:
        sides = {
            "Tailrace": _tailrace(llm, mm_processor_kwargs),
            "transformers": _transformers(model, llm.info.dtype, llm.info.device, mm_processor_kwargs),
        }
        ours, theirs = (ask(warm_up, _QUESTIONS[0], max_tokens).token_ids for ask in sides.values())
        measured: dict[str, list[_Round]] = {name: [] for name in sides}
        for number, file in enumerate(files):
            for name in reversed(sides) if number % 2 else sides:  # So that a drift in speed favours neither.
                measured[name].append(_measure(sides[name], file, max_tokens))
        title = f"{model} in {llm.info.dtype} on {llm.info.device}"
    _report(title, *measured.values())
    agreeing = next(
        (count for count, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]), len(ours)
    )
    click.echo(f"The first {agreeing} of {max_tokens} greedy tokens are the same on both sides.")


def _measure(ask: _Ask, file: bytes, max_tokens: int) -> _Round:
    first, second = ask(file, _QUESTIONS[0], max_tokens), ask(file, _QUESTIONS[1], 1)
    return _Round(first.first_token, (first.last_token - first.first_token) / (max_tokens - 1), second.first_token)


def _report(title: str, ours: list[_Round], theirs: list[_Round]) -> None:
    rows = []
    for index, (name, target) in enumerate(
        (("first token", 1), ("each further token", 3), ("second question's first token", 5))
    ):
        own, other = ([each[index] for each in side] for side in (ours, theirs))
        speedup = median_ratio(other, own)
        times = (f"{1000 * median(each):.1f}" for each in (own, other))
        rows.append([name, *times, f"{speedup:.2f}x", *verdict(speedup, target, at_least=True)])
    print_table(title, ["", "Tailrace, ms", "transformers, ms", "speedup", "target", ""], rows)


def _tailrace(llm: LLM, options: dict[str, Any]) -> _Ask:
    def ask(file: bytes, question: str, count: int) -> _Reply:
        began, params = time.perf_counter(), SamplingParams(max_tokens=count, ignore_eos=True)
        steps = llm.chat_async(user_turn(question, [file]), params, mm_processor_kwargs=options, streaming=True)
        next(steps)
        first_token = time.perf_counter() - began
        token_ids = steps.result().outputs[0].token_ids
        return _Reply(first_token, time.perf_counter() - began, token_ids)

    return ask


def _transformers(name: str, dtype: str, device: str, options: dict[str, Any]) -> _Ask:
    import torch
    from transformers import AutoModelForImageTextToText

    from tailrace_executor.images.loading import load_processor
    from tailrace_executor.images.options import ProcessorOptions

    processor = load_processor(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, attn_implementation="sdpa").to(device)

    def ask(file: bytes, question: str, count: int) -> _Reply:
        began, clock = time.perf_counter(), _TokenClock()
        text = processor.apply_chat_template(user_turn(question, [None]), add_generation_prompt=True)
        arguments = ProcessorOptions(processor.image_processor).read(options)
        inputs = processor(
            text=[text], images=[to_rgb(open_file(file))], add_special_tokens=False, return_tensors="pt", **arguments
        )
        with torch.inference_mode():
            ids = model.generate(
                **inputs.to(device, model.dtype),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=None,
                streamer=clock,
            )
        return _Reply(clock.times[1] - began, clock.times[-1] - began, ids[0, -count:].tolist())

    return ask


class _TokenClock:
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token_ids: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _random_colours(seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8))


def _with_new_corner(image: Image.Image, seed: int) -> bytes:
    changed, file = image.copy(), io.BytesIO()
    changed.paste(_random_colours(seed))
    changed.save(file, "JPEG", quality=90)
    return file.getvalue()

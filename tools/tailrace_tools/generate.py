"""`tailrace generate`."""

import sys
import time
from typing import Any

import click

from tailrace import LLM, SamplingParams
from tailrace_tools.options import DEFAULT_MODEL


@click.command()
@click.argument("prompt")
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A Hugging Face model name, or a folder.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), default=256, show_default=True)
@click.option("--temperature", type=float, help="Sample, rather than take the likeliest token.")
@click.option("--top-p", type=float)
@click.option("--seed", type=int)
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--dtype", default="auto", show_default=True, help="auto, float32, bfloat16 or float16.")
def generate(prompt: str, model: str, raw: bool, device: str, dtype: str, **sampling: Any) -> None:
    """Stream a reply to PROMPT (- reads it from standard input).

    The reply goes to standard output, and the timing line to standard error.
    """
    if prompt == "-":
        prompt = sys.stdin.read()
    params = SamplingParams(**sampling)
    with LLM(model, device=device, dtype=dtype) as llm:
        began = time.perf_counter()
        if raw or not llm.info.has_chat_template:
            stream = llm.generate_async(prompt, params, streaming=True)
        else:
            stream = llm.chat_async([{"role": "user", "content": prompt}], params, streaming=True)
        arrivals = []
        for step in stream:
            arrivals.append((time.perf_counter() - began, step.outputs[0].length))
            click.echo(step.outputs[0].text_diff, nl=False)
        click.echo()
    (first, early_tokens), (last, tokens) = arrivals[0], arrivals[-1]
    rate = (tokens - early_tokens) / (last - first) if tokens > early_tokens else tokens / last
    click.echo(f"[{tokens} tokens, time to first token {first * 1000:.0f} ms, {rate:.1f} tokens/s]", err=True)

"""Clients that are bad neighbours on a shared worker. Each function sends one request of the given size.

They ask the model for almost nothing, so that any delay to other clients comes from handling the requests.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

from tailrace import LLM, SamplingParams, TailraceError

Noise = Callable[[LLM], object]

# Building these requests takes the client itself up to a second. On a small host, that would take a core from the
# model, and the benchmark would measure the client instead of the worker. So the client runs at a low priority.
_NICENESS = 10


def huge_prompt(llm: LLM, size: int) -> None:
    text = "The water leaves the wheel. " * (size // 28) + ".a1b2c3"  # It ends in tokens with low ids.
    llm.generate(text, SamplingParams(max_tokens=1, truncate_prompt_tokens=4))


def huge_chat(llm: LLM, size: int) -> None:
    messages = [{"role": "assistant" if turn % 2 else "user", "content": "Hi"} for turn in range(size | 1)]
    llm.chat(messages, SamplingParams(max_tokens=1, truncate_prompt_tokens=4))


def huge_salt(llm: LLM, size: int) -> None:
    llm.generate([5], SamplingParams(max_tokens=1, n=256, temperature=1), cache_salt="s" * size)


def many_stop_ids(llm: LLM, size: int) -> None:
    llm.generate([5], SamplingParams(max_tokens=1, n=256, temperature=1, stop_token_ids=_first_ids(llm, size)))


def many_bad_ids(llm: LLM, size: int) -> None:
    llm.generate([5], SamplingParams(max_tokens=1, n=256, temperature=1, bad_token_ids=_first_ids(llm, size)))


def _first_ids(llm: LLM, size: int) -> list[int]:
    return list(range(min(llm.info.vocab_size - 1, size)))


@contextlib.contextmanager
def neighbour(noise: Noise, address: str, key_file: Path | None) -> Iterator[Callable[[], bool]]:
    """Makes the noise over and over, in a process of its own. Yields a test of whether a whole round has passed."""
    context = multiprocessing.get_context("spawn")
    connected, round_done = context.Event(), context.Event()
    process = context.Process(target=_repeat, args=(noise, address, key_file, connected, round_done), daemon=True)

    def has_done_a_round() -> bool:
        if not process.is_alive():
            raise TailraceError(f"the neighbour {noise} has failed")
        return round_done.is_set()

    process.start()
    try:
        while not connected.wait(0.1):
            has_done_a_round()
        yield has_done_a_round
    finally:
        process.kill()
        process.join()


def _repeat(noise: Noise, address: str, key_file: Path | None, connected: Event, round_done: Event) -> None:
    with LLM.connect(address, key_file=key_file) as llm:
        os.nice(_NICENESS)
        connected.set()
        while True:
            noise(llm)
            round_done.set()

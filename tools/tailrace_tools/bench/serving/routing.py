"""`tailrace bench routing`: the cache hit rate of two workers behind the Rust router, with each routing policy."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import grpc

from tailrace import LLM, KvCacheConfig
from tailrace.v1 import inference_pb2, inference_pb2_grpc
from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.auth.signing import make_token
from tailrace_tools.bench.measure import print_table, scratch_key
from tailrace_tools.datasets.synthetic import make_rows

_PREFIXES, _PREFIX_TOKENS, _OWN_TOKENS, _OUTPUT_TOKENS = 8, 256, 16, 4
_CONCURRENCY = 4
# A worker's KV cache fits half of the prefixes and its running requests, but not all the prefixes.
_CACHE_TOKENS = 6 * _PREFIX_TOKENS


@click.command()
@click.option(
    "--router", required=True, type=click.Path(exists=True, dir_okay=False), help="The tailrace-router program."
)
@click.option("--model", default="distilbert/distilgpt2", show_default=True)
@click.option("--num-requests", "count", type=click.IntRange(1), default=128, show_default=True)
def routing(router: str, model: str, count: int) -> None:
    """Send prompts that share a few long prefixes through the router, with each of its policies."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 2) // 2, 1)))  # The workers share the host.
    cache = KvCacheConfig(max_tokens=_CACHE_TOKENS)
    lines = []
    with contextlib.ExitStack() as stack:
        key_file = stack.enter_context(scratch_key())
        workers = [stack.enter_context(LLM(model, key_file=key_file, kv_cache_config=cache)) for _ in range(2)]
        prompts = _prompts(count, workers[0].info.vocab_size)
        for policy in ("round-robin", "prefix"):
            before = [worker.get_totals() for worker in workers]
            with _router(os.path.abspath(router), policy, key_file, workers) as address:
                seconds = _send(address, key_file, prompts, salt=policy)
            sent = _growth(workers, before, "promptTokens")
            cached = _growth(workers, before, "cachedTokens")
            split = " / ".join(str(tokens // len(prompts[0])) for tokens in sent)
            lines.append([policy, f"{sum(cached) / sum(sent):.1%}", split, f"{count / seconds:.1f}"])
    title = f"{count} requests over {_PREFIXES} prefixes of {_PREFIX_TOKENS} tokens, {_CONCURRENCY} at a time"
    print_table(title, ["policy", "prompt tokens from the cache", "requests by worker", "requests/s"], lines)


def _growth(workers: list[LLM], before: list[dict[str, Any]], counter: str) -> list[int]:
    """How much each worker's counter has grown since its totals in `before`."""
    return [worker.get_totals()[counter] - old[counter] for worker, old in zip(workers, before, strict=True)]


def _prompts(count: int, vocab_size: int) -> list[Any]:
    rows = make_rows(count, lambda _: _OWN_TOKENS, lambda _: _OUTPUT_TOKENS, vocab_size, _PREFIXES, _PREFIX_TOKENS)
    return [row.content for row in rows]


@contextlib.contextmanager
def _router(program: str, policy: str, key_file: Path, workers: list[LLM]) -> Iterator[str]:
    """Starts the router, and yields its address once it is ready."""
    command = [program, "--listen", "127.0.0.1:0", "--policy", policy, "--key-file", str(key_file)]
    command += [part for worker in workers for part in ("--worker", worker.info.address)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            listening = process.stdout.readline()
            ready = process.stdout.readline()
            if not ready:
                raise click.ClickException(f"the router exited with status {process.wait()}")
            yield listening.split()[-1]
        finally:
            process.kill()


def _send(address: str, key_file: Path, prompts: list[list[int]], salt: str) -> float:
    """Runs all the prompts through the router, and returns the seconds that it took."""
    token = make_token(load_key(key_file).derive(["generate"]), int(time.time()) + 86400)
    params = inference_pb2.SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = inference_pb2_grpc.InferenceStub(channel)

        def run(prompt: list[int]) -> None:
            ids = inference_pb2.TokenIds(ids=prompt)
            request = inference_pb2.GenerateRequest(prompt_token_ids=ids, sampling_params=params, cache_salt=salt)
            list(stub.Generate(request, metadata=(("authorization", token),)))

        began = time.perf_counter()
        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            list(pool.map(run, prompts))
        return time.perf_counter() - began

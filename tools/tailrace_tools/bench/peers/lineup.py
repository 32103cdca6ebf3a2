"""Which engines can take part in a comparison, at which precisions, and with which settings."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tailrace_tools.bench.peers.entrant import Entrant
from tailrace_tools.bench.peers.roofline import ModelShape
from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import Precision

_MAX_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Peers:
    """Where the other engines are. One that is None does not take part."""

    vllm_python: str | None
    llama_server: str | None
    openvino_python: str | None
    ggufs: dict[str, str]  # The label of each file, by its path.


class Lineup:
    """All entrants are alive at once. To fit in memory, each has a KV cache no larger than the workloads need."""

    def __init__(self, model: str, top_p: float | None, shape: ModelShape, workloads: list[Workload]) -> None:
        self._model, self._top_p, self._stored_dtype = model, top_p, shape.stored_dtype
        needed = max(workload.cache_tokens for workload in workloads)
        self._longest = max(max(workload.lengths) for workload in workloads)
        self._cache_tokens = min(needed, max(_MAX_CACHE_BYTES // shape.cache_bytes(1), 2 * self._longest))
        self._cache_gib = math.ceil(shape.cache_bytes(self._cache_tokens) / 2**30)

    def ours(self, variants: list[dict[str, Any]]) -> Iterator[Entrant]:
        """Tailrace with each variant of `LLM`'s arguments. Then the first with logits, and with no worker process."""

        def entrant(engine: str, factory: str, options: dict[str, Any], **more: Any) -> Entrant:
            cache = options.get("kv_cache_config", {})
            # A flag that bears on the cache's size leaves that size to the worker.
            if not {"max_tokens", "free_gpu_memory_fraction", "tokens_per_block", "max_seq_len"} & {*cache, *options}:
                options = options | {"kv_cache_config": cache | {"max_tokens": self._cache_tokens}}
            arguments = {"model": self._model, "top_p": self._top_p, "options": options, **more}
            asked = Precision(options.get("quantization") or options.get("dtype", "auto"))
            return Entrant(engine, asked, sys.executable, factory, arguments, is_peer=False)

        yield from (entrant("tailrace", "tailrace", options) for options in variants)
        yield entrant("logits", "tailrace", variants[0], logits=True)
        yield entrant("in-process", "engine", variants[0])

    def theirs(self, peers: Peers, variants: list[dict[str, Any]], time_limit: float) -> list[Entrant]:
        # Float32 always runs: on a CPU with no bfloat16 instructions, it is several times faster than the default.
        asked = (options.get("dtype", "auto") for options in variants)
        dtypes = list(dict.fromkeys(["auto", "float32", *asked]))
        entrants = list(self._at_each_dtype("transformers", sys.executable, dtypes, self._stored_dtype))
        if peers.vllm_python:
            default = "bfloat16" if self._stored_dtype == "float32" else self._stored_dtype
            sizes = {"cache_gib": self._cache_gib, "longest": self._longest}
            entrants += self._at_each_dtype("vllm", peers.vllm_python, dtypes, default, **sizes)
        if peers.llama_server:
            entrants += (self._llama_cpp(peers.llama_server, *file) for file in peers.ggufs.items())
        if peers.openvino_python:
            entrants += (self._openvino(peers.openvino_python, *file) for file in peers.ggufs.items())
        for each in entrants:
            each.time_limit = time_limit
        return entrants

    def _at_each_dtype(
        self, engine: str, python: str, dtypes: list[str], default: str, **more: Any
    ) -> Iterator[Entrant]:
        """`default` is what the engine is expected to make of "auto"."""
        for dtype in dtypes:
            arguments = {"model": self._model, "top_p": self._top_p, "dtype": dtype, **more}
            precision = Precision(default if dtype == "auto" else dtype)
            yield Entrant(engine, precision, python, engine, arguments, is_default=dtype == "auto")

    def _llama_cpp(self, program: str, path: str, label: str) -> Entrant:
        arguments = {"program": program, "gguf": path, "top_p": self._top_p}
        precision = Precision(label, kv_cache="float16")
        return Entrant("llama.cpp", precision, sys.executable, "llama_cpp", arguments, _llama_candidates)

    def _openvino(self, python: str, path: str, label: str) -> Entrant:
        arguments = {"gguf": path, "top_p": self._top_p, "cache_gib": self._cache_gib}
        precision = Precision(label, kv_cache="int8")
        return Entrant("openvino", precision, python, "openvino", arguments, _openvino_candidates)


def _llama_candidates(workload: Workload) -> list[dict[str, Any]]:
    """With a KV cache for each slot, attention is cheaper. With one for all, more requests share a step."""
    slots = min(len(workload.prompts), 64)
    lengths = sorted(workload.lengths)[-slots:]
    contexts = {False: slots * (lengths[-1] + 1)}
    if slots > 1:
        contexts[True] = sum(lengths) + lengths[-1]
    return [
        {"slots": slots, "context": context, "flash_attention": flash, "unified_cache": unified}
        for unified, context in contexts.items()
        for flash in (True, False)
    ]


def _openvino_candidates(workload: Workload) -> list[dict[str, Any]]:
    """Its 8-bit KV cache, which is the default, is not the faster on every CPU."""
    sizes = [256, 2048] if sum(map(len, workload.prompts)) > 256 else [256]
    return [{"step_tokens": size, "kv_cache": kind} for kind in ("u8", "f16") for size in sizes]

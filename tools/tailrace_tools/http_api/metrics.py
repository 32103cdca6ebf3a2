"""`/metrics`: the series of the Go exporter, the gauges that llm-d reads from vLLM, and counts of HTTP requests."""

import time
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from starlette.responses import Response

from tailrace_rpc.v1.control_pb2 import TrainingState, WorkerInfo
from tailrace_rpc.v1.telemetry_pb2 import FetchStatsResponse, IterationStats, Totals
from tailrace_tools.http_api.backend import Backend, Call

# Each series' name, its field in `Totals` or in the newest `IterationStats`, and its description.
_TOTALS = [
    ("prompt_tokens", "prompt_tokens", "Prompt tokens of requests that reached their first token."),
    ("cached_tokens", "cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("generated_tokens", "generated_tokens", "Tokens generated."),
    ("preemptions", "preemptions", "Times that a sequence was preempted."),
    ("drafts", "drafts", "Drafts of speculative decoding that were run."),
    ("draft_tokens", "draft_tokens", "Tokens of those drafts."),
    ("accepted_tokens", "accepted_tokens", "Drafted tokens that were right."),
    ("dropped_frames", "dropped_frames", "Forged, replayed or malformed request frames."),
]
_HISTOGRAMS = [
    ("time_to_first_token_seconds", "time_to_first_token", "From a request's arrival to its first token."),
    ("request_latency_seconds", "request_latency", "From a request's arrival to its end."),
    ("step_latency_seconds", "step_latency", "The length of an engine step."),
]
_STEP_COUNTERS = [
    ("kv_cache_reused_blocks", "kv_cache_stats.reused_blocks", "Blocks of prompts found in the prefix cache."),
    ("kv_cache_missed_blocks", "kv_cache_stats.missed_blocks", "Blocks of prompts not found in the prefix cache."),
]
_STEP_GAUGES = [
    ("active_sequences", "num_active_requests", "Sequences that hold KV blocks."),
    ("queued_sequences", "num_queued_requests", "Sequences that wait."),
    ("max_active_sequences", "max_num_active_requests", "The most sequences that can be active."),
    ("kv_cache_used_blocks", "kv_cache_stats.used_num_blocks", "Blocks that requests hold."),
    ("kv_cache_max_blocks", "kv_cache_stats.max_num_blocks", "Blocks in the KV cache."),
    ("cpu_memory_bytes", "cpu_mem_usage", "Resident memory of the worker's main process."),
    ("gpu_memory_bytes", "gpu_mem_usage", "Device memory that the worker holds."),
]


class Metrics:
    """It asks the worker at each scrape, so the gauges are those of the newest step."""

    def __init__(self, backend: Backend) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._backend = backend
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "tailrace_http_requests", "HTTP requests ended.", ["route", "status"], registry=registry
        )
        self.in_flight = Gauge("tailrace_http_requests_in_flight", "HTTP requests being answered.", registry=registry)
        self._restarts = Counter(
            "tailrace_worker_restarts", "Times that the worker's instance id changed.", registry=registry
        )
        self._instance_id = ""
        self._of_worker: list[Metric] = []
        registry.register(self)

    async def scrape(self, call: Call) -> Response:
        """Give metrics in Prometheus' text format."""
        fetched = await self._backend.fetch_stats()
        self._of_worker = [_gauge("tailrace_up", "1 if the worker gave its stats, and otherwise 0.", bool(fetched))]
        if fetched:
            self._of_worker += self._read(*fetched)
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def collect(self) -> list[Metric]:
        return self._of_worker

    def _read(self, info: WorkerInfo, training: TrainingState, page: FetchStatsResponse) -> Iterator[Metric]:
        self._restarts.inc(self._instance_id not in ("", info.instance_id))
        self._instance_id = info.instance_id
        yield _gauge("tailrace_worker_info", "Always 1. Names the worker instance.", 1, instance_id=info.instance_id)
        yield _gauge("tailrace_weight_version", "The version of the weights that serve.", training.weight_version)
        yield _gauge("tailrace_paused", "1 while generation is paused, and otherwise 0.", training.paused)
        yield _gauge("tailrace_asleep", "1 while anything sleeps, and otherwise 0.", bool(training.sleeping))
        yield from _from_totals(page.totals)
        step = page.stats[-1] if page.stats else IterationStats()
        for name, field, description in _STEP_COUNTERS:
            yield CounterMetricFamily(f"tailrace_{name}", description, attrgetter(field)(step))
        if page.stats:
            yield from (_gauge(f"tailrace_{name}", text, attrgetter(field)(step)) for name, field, text in _STEP_GAUGES)
            yield _gauge(
                "tailrace_last_step_timestamp_seconds",
                "When the newest step ended.",
                step.timestamp.ToMilliseconds() / 1000,
            )
        yield from self._for_llm_d(info, step)

    def _for_llm_d(self, info: WorkerInfo, step: IterationStats) -> Iterator[Metric]:
        model = {"model_name": self._backend.model_name(info)}
        usage = step.kv_cache_stats.used_num_blocks / max(info.num_blocks, 1)
        yield _gauge("vllm:num_requests_running", "Sequences that hold KV blocks.", step.num_active_requests, **model)
        yield _gauge("vllm:num_requests_waiting", "Sequences that wait.", step.num_queued_requests, **model)
        yield _gauge(
            "vllm:kv_cache_usage_perc", "The share of the KV cache that requests hold, from 0 to 1.", usage, **model
        )
        sizes = {"block_size": str(info.tokens_per_block), "num_gpu_blocks": str(info.num_blocks)}
        yield _gauge("vllm:cache_config_info", "Always 1. Its labels describe the KV cache.", 1, **sizes)
        requests = self._backend.with_adapters.items()
        running = {name for result, name in requests if result.decoding_iter}
        yield _gauge(
            "vllm:lora_requests_info",
            "The time now. Its labels name the adapters of this process's requests.",
            time.time(),
            max_lora=str(info.limits.max_loras),
            running_lora_adapters=",".join(sorted(running)),
            waiting_lora_adapters=",".join(sorted({name for _, name in requests} - running)),
        )


def _from_totals(totals: Totals) -> Iterator[Metric]:
    for name, field, description in _TOTALS:
        yield CounterMetricFamily(f"tailrace_{name}", description, getattr(totals, field))
    finished = CounterMetricFamily("tailrace_finished_outputs", "Outputs ended, by reason.", labels=["reason"])
    for reason, count in sorted(totals.finished.items()):
        finished.add_metric([reason], count)
    yield finished
    for name, field, description in _HISTOGRAMS:
        histogram = getattr(totals, field)
        # The worker counts each bucket by itself, and Prometheus' are cumulative.
        buckets = list(zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True))
        yield HistogramMetricFamily(f"tailrace_{name}", description, buckets, histogram.sum)


def _gauge(name: str, description: str, value: float, **labels: str) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge

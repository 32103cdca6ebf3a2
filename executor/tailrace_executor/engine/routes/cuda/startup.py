"""Sets up the fast parts of the CUDA route. Each is checked first, and one that fails is left out, with a warning."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from tailrace_executor.engine.model import llama_layout
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.precision import Precision
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.cuda import checks
from tailrace_executor.engine.routes.cuda.attention import TritonAttention
from tailrace_executor.engine.routes.cuda.copier import AsyncCopier
from tailrace_executor.engine.routes.cuda.decoder import Decoder
from tailrace_executor.engine.routes.cuda.graphs import Graphs, batch_sizes
from tailrace_executor.engine.routes.cuda.route import CudaRoute
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.route import Route
from tailrace_executor.engine.routes.stock import StockRoute
from tailrace_executor.engine.sampling.copier import Copier, PlainCopier
from tailrace_rpc.errors import EngineDeadError, describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")


class CudaStartup:
    """With tensor parallelism, all ranks make the same calls, and leave out whatever fails on any of them."""

    def __init__(self, config: WorkerConfig, max_seq_len: int, group: Group | None) -> None:
        self._config = config
        self._max_seq_len = max_seq_len
        self._group = group
        self._max_adapters = config.lora_config.max_loras if config.enable_lora and not group else 0

    def pick_route(
        self, model: StockModel, shapes: list[LayerShape], precision: Precision, probe: Callable[[Route], str]
    ) -> tuple[Route, str]:
        """The fused route if it can run and is right, and otherwise the stock one and what is wrong with that."""
        stock, block = StockRoute(model, TritonAttention), self._config.kv_cache_config.tokens_per_block
        if problem := self._failure_of(checks.check_attention, shapes, block, precision.cache_dtype, model.device):
            return stock, problem
        is_plain = not precision.quantization and precision.cache_dtype == model.dtype
        if is_plain and (parts := llama_layout.find_parts(model)):
            decoder = Decoder(parts, self._max_seq_len, self._config.lora_config.max_lora_rank, self._group)
            fused = CudaRoute(decoder, self._group)
            problem = probe(fused)
            if not problem and self._max_adapters:
                problem = self._failure_of(checks.check_adapters, decoder)
            if not problem:
                return fused, ""
            logger.warning("%r runs on the stock route, since on the fused one %s", self._config.model, problem)
        return stock, probe(stock)

    def add_graphs(self, route: Route, cache: KvCache, max_num_tokens: int, vocab_size: int) -> CudaRoute | None:
        """The route with CUDA graphs for this cache, or None if it is to run without."""
        if not isinstance(route, CudaRoute) or self._config.enforce_eager:
            return None
        rows = self._config.max_batch_size + self._config.speculative_config.max_draft_len  # A drafted token is a row.
        sizes = batch_sizes(min(rows, max_num_tokens))
        graphs = Graphs(cache, sizes, self._max_seq_len, self._max_adapters)
        problem = self._failure_of(graphs.capture_all, partial(route.decoder.run, cache))
        problem = problem or self._failure_of(checks.check_graphs, route, graphs, cache, self._max_seq_len, vocab_size)
        if problem:
            logger.warning("%r runs without CUDA graphs, since %s", self._config.model, problem)
        return None if problem else route.with_graphs(graphs)

    def make_copier(self, device: torch.device) -> Copier:
        copier = AsyncCopier(device)
        if problem := self._failure_of(checks.check_copier, copier, device):
            logger.warning("results leave the GPU by blocking copies, since %s", problem)
            return PlainCopier()
        return copier

    def _failure_of(self, check: Callable[..., None], *arguments: object) -> str:
        """Runs a check, and says why it failed, or returns an empty string."""
        problem = ""
        try:
            check(*arguments)
        except EngineDeadError:
            raise
        except Exception as error:  # Triton and CUDA raise many kinds.
            if self._group and isinstance(error, torch.OutOfMemoryError):
                raise  # The other ranks may have had room, and be waiting for this one in NCCL.
            problem = f"a check at load failed ({describe(error)})"
        return self._group.first_problem(problem) if self._group else problem

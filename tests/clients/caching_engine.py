"""A scripted engine with a prefix cache, for tests that need KV events and cannot wait for torch."""

from collections import OrderedDict
from dataclasses import replace
from hashlib import sha256

from tailrace_rpc.v1.telemetry_pb2 import KvCacheEvent
from tests.engines import ScriptedEngine


class CachingEngine(ScriptedEngine):
    """Caches the full blocks of prompts, and evicts the least recently used, tail first."""

    def __init__(self, config, context):
        super().__init__(config, context)
        size = config.kv_cache_config.tokens_per_block
        self.info = replace(self.info, tokens_per_block=size, num_blocks=config.kv_cache_config.max_tokens // size)
        self._cached = OrderedDict()

    def _start(self, request, output):
        super()._start(request, output)
        size, prompt = self.info.tokens_per_block, request.prompt
        salt_digest = sha256(request.cache_salt.encode()).hexdigest() if request.cache_salt else ""
        chain, stored = [], None
        for end in range(size, len(prompt) + 1, size):
            parent, tokens = chain[-1] if chain else None, prompt[end - size : end]
            chain.append(int.from_bytes(sha256(repr((salt_digest, parent, tokens)).encode()).digest()[:8]))
            if chain[-1] in self._cached:
                output.prefilled[request.id] += size if end < len(prompt) else 0
                continue
            if stored is None:
                output.kv_events.append(KvCacheEvent(stored={"parent_hash": parent, "salt_digest": salt_digest}))
                stored = output.kv_events[-1].stored
            stored.blocks.add(block_hash=chain[-1], token_ids=tokens)
        for block_hash in reversed(chain):
            self._cached[block_hash] = None
            self._cached.move_to_end(block_hash)
        if evicted := [self._cached.popitem(last=False)[0] for _ in range(len(self._cached) - self.info.num_blocks)]:
            output.kv_events.append(KvCacheEvent(removed={"block_hashes": evicted}))

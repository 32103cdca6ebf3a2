"""Refuses a list of context-only prompts that the context worker's KV cache could not hold all at once.

Each prompt's blocks stay pinned until its ticket is used, and `generate` returns the tickets only when the whole list
has finished. A list that is too large would therefore wait until its own first tickets had expired.
"""

from collections.abc import Iterable
from typing import Any

from grpc import StatusCode

from tailrace._connection.proxy import Proxy
from tailrace._inputs import Options, build_request
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.control import methods
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import GenerateRequest, TokenizeRequest


def check_lease_room(proxy: Proxy, rows: Iterable[tuple[Any, Options]]) -> None:
    info, size = proxy.info, proxy.info.tokens_per_block
    if not info.num_blocks or (info.capabilities and Capability.KV_TRANSFER not in info.capabilities):
        return
    shares_blocks = info.enable_block_reuse or not info.HasField("enable_block_reuse")
    shared: set[int] = set()  # For each full block, a hash of the prompt up to its end.
    unshared = 0
    for row, (prompt, options) in enumerate(rows):
        if getattr(options.disaggregated_params, "request_type", None) != "context_only":
            continue
        try:
            request = build_request(prompt, options, streaming=False)
            tokens = _tokens_of(proxy, request)
        except RequestError:
            continue  # The row will fail by itself, and pin nothing.
        if not 0 < len(tokens) <= min(info.limits.max_input_len, info.num_blocks * size):
            continue
        full_blocks = _hash_blocks(tokens, size, request.cache_salt) if shares_blocks else []
        own_blocks = -(-len(tokens) // size) - len(full_blocks)
        # A prompt's last block is always computed afresh, even if it is then merged with a cached one.
        recomputed = not own_blocks and full_blocks[-1] in shared
        shared.update(full_blocks)
        unshared += own_blocks
        if len(shared) + unshared + recomputed > info.num_blocks:
            raise RequestError(
                f"the KV cache ({info.num_blocks} blocks of {size} tokens) holds the context-only prompts only up to "
                f"row {row - 1}, and their blocks stay pinned until their tickets are used; pass a shorter list, or "
                "use generate_iter and pass each ticket on as it comes",
                StatusCode.RESOURCE_EXHAUSTED,
            )


def _hash_blocks(tokens: list[int], size: int, salt: str) -> list[int]:
    hashes = [hash(salt)]
    for end in range(size, len(tokens) + 1, size):
        hashes.append(hash((hashes[-1], *tokens[end - size : end])))
    return hashes[1:]


def _tokens_of(proxy: Proxy, request: GenerateRequest) -> list[int]:
    params = request.sampling_params
    tokens = request.prompt_token_ids.ids[:]
    if (kind := request.WhichOneof("input")) in ("prompt", "chat"):
        special = params.add_special_tokens or not params.HasField("add_special_tokens")
        text = TokenizeRequest(**{kind: getattr(request, kind)}, add_special_tokens=special)
        tokens = proxy.channel.call(methods.TOKENIZE, text).token_ids[:]
    return tokens[-params.truncate_prompt_tokens :]

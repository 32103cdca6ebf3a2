"""A sidecar that keeps an exact copy of a worker's cached blocks: python follow_cache.py 127.0.0.1:50051

Its key needs only the events scope. It may start before or long after the worker, and outlives restarts.
"""

import contextlib
import sys
import time

from grpc import StatusCode

from tailrace import Monitor, RequestError

blocks: dict[int, list[int]] = {}  # Each block's tokens, by its hash.

with Monitor(sys.argv[1], wait=600) as monitor, contextlib.suppress(KeyboardInterrupt):
    while True:
        try:
            events = monitor.get_kv_cache_events(timeout=None)
        except RequestError as error:
            if error.code != StatusCode.UNAVAILABLE:
                raise
            time.sleep(1)
            continue
        for data in (event["data"] for event in events):
            if data["type"] == "created":  # Also how a snapshot begins, for a reader that has fallen behind.
                blocks.clear()
            for block in data.get("blocks", ()):
                blocks[block["block_hash"]] = [token["token_id"] for token in block["tokens"]]
            for block_hash in data.get("block_hashes", ()):
                del blocks[block_hash]
        print(f"{len(blocks)} blocks, {sum(map(len, blocks.values()))} tokens", flush=True)

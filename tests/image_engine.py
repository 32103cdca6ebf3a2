"""An engine that takes images, and shows tests what it was given."""

import base64
import json
import pickle
from dataclasses import replace
from pathlib import Path

from tailrace_executor.engine import Capability
from tailrace_rpc.v1.telemetry_pb2 import BlocksStored, KvCacheEvent, StoredBlock
from tailrace_tools.bench.null_engine import NullEngine
from tests.tiny_processors import file_of

SEEING = f"{__name__}:SeeingEngine"


class SeeingEngine(NullEngine):
    """Repeats its prompt, and leaves the last one that it got in the model's folder. Each image stores one block."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self._folder = Path(config.model)
        vocabulary = json.loads((self._folder / "tokenizer.json").read_text())["model"]["vocab"]
        self.info = replace(
            self.info, capabilities={Capability.IMAGES, Capability.SAMPLING}, image_token_id=len(vocabulary) - 4
        )
        self._events, self._stored = [], 0

    def add(self, request):
        (self._folder / "seen").write_bytes(pickle.dumps((request.prompt, request.images)))
        for image in request.images:
            text = StoredBlock(block_hash=self._stored + 1, token_ids=[1])
            block = StoredBlock(block_hash=self._stored + 2, token_ids=[2], image_digests=[image.digest.hex()])
            self._events.append(KvCacheEvent(stored=BlocksStored(blocks=[text, block])))
            self._stored += 2
        super().add(request)

    def step(self):
        output = super().step()
        output.kv_events, self._events = self._events, []
        return output


def seen(folder):
    """The last prompt's token ids and images."""
    return pickle.loads((Path(folder) / "seen").read_bytes())


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def asking(*urls, text="what?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]

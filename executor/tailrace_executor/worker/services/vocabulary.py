"""The GetVocabulary method: the text of every token id, worked out once and away from the engine loop."""

import asyncio
from typing import TYPE_CHECKING

from grpc import StatusCode

from tailrace_executor.postproc.token_texts import TokenDecoder
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PAGE_TOKENS = 16384  # The gRPC thread builds a page in a few milliseconds.
_BATCH_TOKENS = 2048  # Converting a batch to and from Python holds the GIL, which the engine loop needs.


def token_texts(tokenizer: "Tokenizer", vocab_size: int) -> list[str]:
    decoder, tokens = TokenDecoder(tokenizer), range(vocab_size)
    return [text for start in tokens[::_BATCH_TOKENS] for text in decoder.decode(tokens[start : start + _BATCH_TOKENS])]


class VocabularyService:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._texts: asyncio.Task[list[str]] | None = None  # The first call starts it, and all calls share it.

    async def get_vocabulary(self, request: pb.GetVocabularyRequest) -> pb.GetVocabularyResponse:
        loaded, first = self._lifecycle.loop.loaded, request.first_token_id
        tokenizer, size = loaded.postprocess_tokenizer, loaded.info.vocab_size
        if tokenizer is None:
            raise RequestError(
                "the worker has no tokenizer: skip_tokenizer_init is set", StatusCode.FAILED_PRECONDITION
            )
        if first > size:
            raise RequestError(f"first_token_id must be from 0 to {size}, not {first}")
        if self._texts is None:
            self._texts = self._lifecycle.spawn(asyncio.to_thread(token_texts, tokenizer.backend, size))
        texts = await asyncio.shield(self._texts)
        count = _PAGE_TOKENS
        while True:
            page = pb.GetVocabularyResponse(texts=texts[first : first + count], more=first + count < size)
            if count == 1 or page.ByteSize() <= PAGE_BYTES:
                return page
            count //= 2

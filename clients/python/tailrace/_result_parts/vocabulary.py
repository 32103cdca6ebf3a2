"""The text of every token id, for `Logprob.decoded_token`, so that the caller's process needs no tokenizer.

A thread fetches it from the worker once for each attachment, when a request first asks for logprobs, or has a reply to
parse. A blocking call does not wait for that unless it reads logprobs as dicts, or a message.
"""

import asyncio
import logging
import os
import threading
import weakref
from concurrent.futures import Future, wait

from grpc import StatusCode

from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import GenerateRequest, GetVocabularyRequest

logger = logging.getLogger("tailrace.client")

_LAST_CHANCE_SECONDS = 10.0  # How long a shutdown or a fork waits for a fetch.
_WORTH_RETRYING = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)


class Vocabulary:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._partial_characters: dict[int, bytes] = {}
        self._fetch: Future[None] | None = None  # The fetch in progress.
        self._should_fetch = True
        self._lock = threading.RLock()  # A signal handler may call in while its thread holds the lock.

    @property
    def is_fetching(self) -> bool:
        return self._fetch is not None

    def label(self, state: RequestState, request: GenerateRequest, channel: Channel) -> None:
        """If the request gets both logprobs and text, makes this the source of its `decoded_token`s."""
        first = state.outputs[0]
        if first.logprobs is None and first.prompt_logprobs is None:
            return
        if request.sampling_params.HasField("detokenize") and not request.sampling_params.detokenize:
            return
        for output in state.outputs:
            for table in (output.logprobs, output.prompt_logprobs):
                if table is not None:
                    table.texts = self
        self.fetch(channel)

    def fetch(self, channel: Channel) -> None:
        """Starts the fetch, unless that has been done."""
        with self._lock:
            if self._should_fetch:
                self._start_fetch(channel)

    def get(self, token_id: int, /) -> str | None:
        """The token's text, or None if the worker did not give it. It waits for a fetch in progress."""
        if fetch := self._fetch:
            fetch.result()  # Each of its calls has a deadline, and ends with the attachment.
        texts = self._texts
        return texts[token_id] if 0 <= token_id < len(texts) else None

    def bytes_of(self, token_id: int) -> bytes:
        """Unlike its text, a token's bytes are exact where it is only a part of a character."""
        text = self.get(token_id) or ""
        return self._partial_characters.get(token_id) or text.encode()

    async def wait_async(self, state: RequestState) -> None:
        """Waits until reading the request's logprobs or its message would not block."""
        tables = (state.outputs[0].logprobs, state.outputs[0].prompt_logprobs)
        is_needed = state.is_chat or any(table is not None and table.texts is self for table in tables)
        if (fetch := self._fetch) and is_needed:
            await asyncio.wrap_future(fetch)

    def finish_fetch(self) -> None:
        """Call before the worker goes out of reach, since results may be read after that."""
        if fetch := self._fetch:
            wait([fetch], _LAST_CHANCE_SECONDS)

    def _start_fetch(self, channel: Channel) -> None:
        fetch: Future[None] = Future()
        fetch.set_running_or_notify_cancel()  # Now a waiter that is cancelled cannot cancel it for the others.
        _vocabularies.add(self)
        # The thread takes the lock before it clears these, so it cannot do so before they are set.
        threading.Thread(target=self._run, args=(channel, fetch), name="tailrace-vocabulary", daemon=True).start()
        self._fetch, self._should_fetch = fetch, False

    def _run(self, channel: Channel, fetch: "Future[None]") -> None:
        retry = False
        try:
            self._texts, self._partial_characters = _fetch_texts(channel)
        except RequestError as error:
            retry = error.code in _WORTH_RETRYING  # With the next request that asks for logprobs.
            if error.code != StatusCode.FAILED_PRECONDITION:  # That says only that the worker has no tokenizer.
                cause = "it is too old" if error.code == StatusCode.UNIMPLEMENTED else error
                logger.warning("decoded_token will be None, as the worker did not give its vocabulary: %s", cause)
        finally:
            with self._lock:
                self._fetch, self._should_fetch = None, retry
            fetch.set_result(None)


def _fetch_texts(channel: Channel) -> tuple[list[str], dict[int, bytes]]:
    texts: list[str] = []
    partial_characters: dict[int, bytes] = {}
    while True:
        page = channel.call(methods.GET_VOCABULARY, GetVocabularyRequest(first_token_id=len(texts)))
        texts += page.texts
        partial_characters.update(page.partial_characters)
        if not (page.more and page.texts):
            return texts, partial_characters


# A forked child can read its parent's results, but has no thread that would finish a fetch.
_vocabularies: "weakref.WeakSet[Vocabulary]" = weakref.WeakSet()


def _finish_fetches() -> None:
    for vocabulary in list(_vocabularies):
        vocabulary.finish_fetch()


def _forget_fetches() -> None:
    for vocabulary in _vocabularies:
        vocabulary._fetch = None


os.register_at_fork(before=_finish_fetches, after_in_child=_forget_fetches)

"""The HTTP process's attachment to its worker, and the check of callers' tokens against that worker's key."""

import asyncio
import contextlib
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from grpc import RpcError, StatusCode

from tailrace import LLM, LoRARequest, RequestError, RequestOutput
from tailrace._connection.proxy import Proxy
from tailrace._result_parts.reply_parser import delimiters_without_tools, load_templates
from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.auth.signing import Verifier, is_signed_call
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import call_error
from tailrace_rpc.control.methods import In, Method, Out
from tailrace_rpc.errors import describe
from tailrace_rpc.v1.control_pb2 import GetWorkerInfoRequest, TrainingState, WorkerInfo
from tailrace_rpc.v1.telemetry_pb2 import FetchStatsRequest, FetchStatsResponse
from tailrace_tools.http_api import threads
from tailrace_tools.http_api.errors import ApiError
from tailrace_tools.http_api.settings import Settings

logger = logging.getLogger("tailrace.http")

_RETRY_SECONDS = 0.2
_PATIENCE_SECONDS = 1.0  # The longest that a request waits for the first attachment, before it gets a 503.
_PROBE_SECONDS = 2.0


class Backend:
    """All of the HTTP process's use of the SDK's private parts is here."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key = load_key(settings.key_file)
        self._verifier = Verifier(self._key, "")
        self._llm: LLM | None = None
        self._attached = asyncio.Event()
        self._absence = "the first attempt to attach is under way"
        self._parser_loads: dict[str, asyncio.Future[object]] = {}  # By response template.
        self._special_delimiters: dict[tuple[str, str], bool] = {}  # By tokenizer and response template.
        self.started = int(time.time())
        self.with_adapters: dict[RequestOutput, str] = {}  # The unfinished requests that name an adapter.

    def start(self, fail: Callable[[Exception], object]) -> None:
        """Attaches in the background, however long the worker takes. `fail` is called if it refuses the key."""
        loop = asyncio.get_running_loop()

        def attach() -> None:
            try:
                loop.call_soon_threadsafe(self._take, self._connect())
            except Exception as error:
                loop.call_soon_threadsafe(fail, error)

        threading.Thread(target=attach, name="tailrace-attach", daemon=True).start()

    def close(self) -> None:
        """Fails the requests that are still running."""
        if self._llm:
            self._llm.shutdown()

    def authorize(self, header: str | None, scope: str | None) -> str:
        """Returns the name of the token's tenant."""
        if self._llm and (key := self._llm._proxy.channel.key) is not self._key:  # A restart may bring a new key.
            self._key, self._verifier = key, Verifier(key, "")
        header = _with_one_bearer(header)
        try:
            self._verifier.verify(header, "", b"", time.time()).require(scope)
        except RequestError as error:
            if str(error).startswith("malformed"):
                raise ApiError(
                    401, "the API key is no Tailrace token; `tailrace token --scopes generate` prints one"
                ) from None
            raise
        return hashlib.sha256(str(header).encode()).hexdigest()[:16]

    def signed_call(self, header: str | None) -> str:
        """For an admin route: refuses any other kind of credential. Only the worker can verify the signature."""
        if (header := _with_one_bearer(header)) and is_signed_call(header):
            return header
        self.authorize(header, None)
        raise ApiError(403, "admin routes take a signed call, not a token; `tailrace sign` prints one")

    async def relay(self, method: Method[In, Out], request: In, signature: str) -> Out:
        """Calls the worker with the caller's credential, and never this process's. Cancelling it cancels the call."""
        proxy = (await self.worker()).proxy
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def on_done(_: object) -> None:
            loop.call_soon_threadsafe(done.set)

        call = proxy.channel.start(method, request, None, signature)
        call.add_done_callback(on_done)
        try:
            await done.wait()
            return call.result()
        except RpcError as error:
            proxy.ledger.check_alive()
            raise call_error(error) from None
        finally:
            call.cancel()

    async def fetch_info(self) -> WorkerInfo:
        """Unlike `Worker.info`, which is from when this process attached, it is up to date."""
        proxy = (await self.worker()).proxy
        return (await threads.BACKEND.run(proxy.call, methods.GET_WORKER_INFO, GetWorkerInfoRequest())).info

    async def worker(self) -> "Worker":
        """Raises while there is none."""
        if self._llm is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._attached.wait(), _PATIENCE_SECONDS)
        if self._llm is None:
            raise ApiError(503, f"the worker is not ready: {self._absence}")
        proxy = self._llm._link.live(wait=False)
        return Worker(self._llm, proxy, self.model_name(proxy.info))

    async def is_ready(self) -> bool:
        proxy = self._llm and self._llm._proxy
        return bool(
            proxy
            and not proxy.ledger.death_reason
            and await threads.BACKEND.run(proxy.channel.is_ready, _PROBE_SECONDS)
        )

    async def fetch_stats(self) -> tuple[WorkerInfo, TrainingState, FetchStatsResponse] | None:
        """None while there is no worker, and for one that keeps no stats or will not give them."""
        if self._llm is None or "stats" not in self._key.scopes:
            return None
        proxy, request = self._llm._proxy, FetchStatsRequest(latest=True)
        with contextlib.suppress(RequestError):
            page = await threads.BACKEND.run(proxy.channel.call, methods.FETCH_STATS, request, _PROBE_SECONDS)
            return proxy.info, proxy.training, page
        return None

    def model_name(self, info: WorkerInfo) -> str:
        return self._settings.served_model_name or info.model

    async def parses_replies(self, info: WorkerInfo, has_tools: bool) -> bool:
        """Whether a chat's reply can have more than content. Await it before reading one."""
        await asyncio.shield(self._load_parser(info))
        return load_templates(info.chat_format.response_template_json, has_tools) is not None

    async def needs_special_tokens(self, worker: "Worker") -> bool:
        """Whether a reply with no tools can be parsed only if its text keeps them."""
        llm, chat_format = worker.llm, worker.info.chat_format
        if not chat_format.uses_special_tokens:
            return False

        def ask() -> bool:
            tokens = llm.tokenize(
                delimiters_without_tools(chat_format.response_template_json), add_special_tokens=False
            )
            return llm.detokenize(tokens) != llm.detokenize(tokens, skip_special_tokens=True)

        if (key := (worker.info.tokenizer, chat_format.response_template_json)) not in self._special_delimiters:
            self._special_delimiters[key] = await threads.BACKEND.run(ask)
        return self._special_delimiters[key]

    def _load_parser(self, info: WorkerInfo) -> "asyncio.Future[object]":
        """It imports transformers on a thread, so that streams go on meanwhile."""
        template = info.chat_format.response_template_json
        if template not in self._parser_loads:
            self._parser_loads[template] = threads.BACKEND.run(load_templates, template, True)
        return self._parser_loads[template]

    def _connect(self) -> LLM:
        settings = self._settings
        while True:
            try:
                return LLM.connect(settings.worker, key_file=settings.key_file, tls=settings.worker_tls, reconnect=True)
            except RequestError as error:
                if error.code not in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
                    raise
                if self._absence != (absence := describe(error)):
                    self._absence = absence
                    logger.info("waiting for the worker: %s", absence)
            time.sleep(_RETRY_SECONDS)

    def _take(self, llm: LLM) -> None:
        self._llm = llm
        self._attached.set()
        self._load_parser(llm._proxy.info)


def _with_one_bearer(header: str | None) -> str | None:
    """`tailrace token` prints the word Bearer, and OpenAI's clients add their own."""
    return header and re.sub(r"^(?:bearer +)+", "Bearer ", header, flags=re.IGNORECASE)


class Worker(NamedTuple):
    """The attachment of the moment."""

    llm: LLM
    proxy: Proxy
    model_name: str

    @property
    def info(self) -> WorkerInfo:
        return self.proxy.info

    def tokens_to_keep(self, truncate_prompt_tokens: int | None) -> int | None:
        """As in vLLM, -1 stands for as many as fit the context and the KV cache."""
        if truncate_prompt_tokens != -1:
            return truncate_prompt_tokens
        info = self.info
        limits = (info.limits.max_input_len, info.limits.max_seq_len, info.num_blocks * info.tokens_per_block)
        return min(filter(None, limits), default=None)

    def token_text(self, token: int) -> str | None:
        return self.proxy.ledger.vocabulary.get(token)

    def token_bytes(self, token: int) -> bytes:
        return self.proxy.ledger.vocabulary.bytes_of(token)

    def find_adapter(self, model: str | None) -> LoRARequest | None:
        """What a request's `model` picks: None for the base model. It is only ever a name, and never a path."""
        if not model or model == self.model_name:
            return None
        if model not in self.info.adapters:
            served = ", ".join([self.model_name, *self.info.adapters])
            raise ApiError(
                404, f"there is no model {model!r:.200}; this server has {served}", "model", "model_not_found"
            )
        return LoRARequest(model)


class Call(NamedTuple):
    """What a handler knows of its request, besides the body."""

    backend: Backend
    tenant: str
    path_params: dict[str, str]
    signature: str = ""  # On an admin route: the `authorization` header, which is yet to be verified.

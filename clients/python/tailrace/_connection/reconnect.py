"""`LLM.connect(reconnect=True)`: a thread that attaches again whenever the attachment ends.

Each attachment is a new `Proxy` with its own channel, ledger and arena. Requests never move between them, and a
result stays with the one that ran it, so aborting an old result cannot hit a new request.
"""

import atexit
import logging
import os
import threading
from collections.abc import Callable

from tailrace._connection.launch import connect_channel
from tailrace._connection.link import Link
from tailrace._connection.proxy import SHUT_DOWN, Proxy
from tailrace_rpc.auth.keys import Key, StrPath, load_key
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import EngineDeadError, describe
from tailrace_rpc.host.descriptors import check_descriptors

logger = logging.getLogger("tailrace.client")

_FIRST_DELAY_SECONDS = 0.05  # Between attempts. It doubles each time.
_LONGEST_DELAY_SECONDS = 1.0
_HELLO_SECONDS = 5.0  # A host that has vanished answers nothing, and its address may be another host's by now.


def attach(
    address: str,
    key_file: StrPath | None,
    transport: str,
    tls: bool | StrPath,
    wait: float,
    reconnect_timeout: float | None,
) -> Link:
    """Attaches to a running worker. With a `reconnect_timeout` of None, the link does not reconnect."""
    proxy = Proxy(connect_channel(address, _generate_key(key_file), tls, wait), None, transport)
    if reconnect_timeout is None:
        return Link(proxy)
    # The files are read for each attempt, since a restart may renew them. By then the working folder may be another.
    key_file = key_file and _absolute(key_file)
    tls = tls if isinstance(tls, bool) else _absolute(tls)

    def open_channel() -> Channel:
        check_descriptors("this process")
        return Channel(address, _generate_key(key_file), tls)

    return ReconnectingLink(proxy, open_channel, transport, reconnect_timeout)


def _generate_key(key_file: StrPath | None) -> Key:
    key = load_key(key_file)
    key.derive(["generate"])  # Raises KeyFileError if the key lacks that scope.
    return key


def _absolute(path: StrPath) -> str:
    return os.path.abspath(os.path.expanduser(path))


class ReconnectingLink(Link):
    """It keeps trying until `shutdown`, until the `LLM` is garbage-collected, or until the process exits."""

    def __init__(self, proxy: Proxy, open_channel: Callable[[], Channel], transport: str, timeout: float) -> None:
        super().__init__(proxy)
        self._open_channel = open_channel
        self._transport = transport
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._changed = threading.Condition()  # Guards `proxy`, `_attempt` and `_is_shut_down`.
        self._attempt: Channel | None = None  # The channel of the attempt in progress. Closing it ends the attempt.
        self._last_failure = ""
        self._is_shut_down = False
        self._llm_was_collected = False
        atexit.register(self.shutdown)
        threading.Thread(target=self._run, name="tailrace-reconnect", daemon=True).start()

    def live(self, *, wait: bool) -> Proxy:
        proxy = self.proxy
        proxy.ledger.check_process()
        if wait and proxy.ledger.death_reason:
            with self._changed:
                self._changed.wait_for(lambda: self._is_shut_down or not self.proxy.ledger.death_reason, self._timeout)
            proxy = self.proxy
        if self._is_shut_down:
            raise EngineDeadError(SHUT_DOWN)
        if reason := proxy.ledger.death_reason:
            waited = f" within reconnect_timeout ({self._timeout:g} s)" if wait else " yet"
            failure = f" (last attempt: {self._last_failure})" if self._last_failure else ""
            raise EngineDeadError(f"{reason}; the LLM has not attached again{waited}, and keeps trying{failure}")
        return proxy

    def on_llm_collected(self) -> None:
        self._llm_was_collected = True
        super().on_llm_collected()

    def shutdown(self) -> None:
        if self.proxy.ledger.is_in_forked_child:
            return
        with self._changed:
            self._is_shut_down = True
            attempt, self._attempt = self._attempt, None
            self._changed.notify_all()
        if attempt:
            attempt.close()
        super().shutdown()

    @property
    def _is_wanted(self) -> bool:
        return not (self._is_shut_down or self._llm_was_collected)

    def _run(self) -> None:
        while self.proxy.wait_until_closed() and self._is_wanted:
            logger.warning("%s; trying to attach again", self.proxy.ledger.death_reason)
            delay = _FIRST_DELAY_SECONDS
            while self._is_wanted and not self._try_to_attach():
                with self._changed:
                    self._changed.wait_for(lambda: self._is_shut_down, delay)
                delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
        atexit.unregister(self.shutdown)

    def _try_to_attach(self) -> bool:
        channel, ledger = None, self.proxy.ledger
        try:
            channel = self._open_channel()
            with self._changed:
                if self._is_shut_down:
                    raise EngineDeadError(SHUT_DOWN)
                self._attempt = channel
            channel.hello(_HELLO_SECONDS)
            proxy = Proxy(channel, None, self._transport, ledger.earlier_requests + ledger.last_id)
        except Exception as error:  # Even a wrong key or a shortage of descriptors may be put right in time.
            self._attempt, self._last_failure = None, describe(error)
            logger.debug("could not attach again: %s", self._last_failure)
            if channel:
                channel.close()
            return False
        with self._changed:
            self.proxy, self._attempt, self._last_failure = proxy, None, ""
            self._changed.notify_all()
        if self._is_wanted:
            logger.info("attached again to the worker at %s", channel.address)
        else:
            proxy.shutdown()
        return True

"""Keeps a job's rows from failing only because its other rows fill the worker's queue."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from tailrace import RequestError


class Pacer:
    """A row that is refused for lack of room waits for another to end, and fails only if it is refused when alone."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._sent = 0
        self._waiting: deque[asyncio.Event] = deque()

    async def run(self, attempt: Callable[[], Awaitable[None]]) -> None:
        try:
            while not await self._try(attempt):
                if self._in_flight:
                    self._waiting.append(turn := asyncio.Event())
                    await turn.wait()
        finally:
            if self._waiting:
                self._waiting.popleft().set()

    async def _try(self, attempt: Callable[[], Awaitable[None]]) -> bool:
        """Returns False if the row was refused, and another row was in flight at some time during the attempt."""
        self._in_flight += 1
        self._sent += 1
        started_alone, number = self._in_flight == 1, self._sent
        try:
            await attempt()
        except RequestError as error:
            if error.code != StatusCode.RESOURCE_EXHAUSTED or (started_alone and number == self._sent):
                raise
            return False
        finally:
            self._in_flight -= 1
        return True

"""The last stop before admission. Planned requests wait here during a pause, and fail here while the worker sleeps."""

import math
import time
from collections.abc import Mapping

from tailrace_executor.worker.disaggregation.tickets import Tickets
from tailrace_executor.worker.requests.admission import Admission
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_rpc.errors import RequestError


class Gate:
    """A closed gate holds the requests that arrive after it closed. Earlier ones pass, even if planned late."""

    def __init__(
        self, clients: Mapping[int, Attachment], admission: Admission, running: RunningSequences, tickets: Tickets
    ) -> None:
        self.refusal: RequestError | None = None  # While it is set, requests fail with it.
        self.holds_images = False  # Whether a held request may be taking up room under `max_pixel_bytes`.
        self._clients = clients
        self._admission = admission
        self._running = running
        self._tickets = tickets
        self._closed_at = math.inf

    def admit(self, request: Request) -> None:
        if self.refusal:
            self._running.fail(request, self.refusal)
        elif request.arrived > self._closed_at:
            request.is_held = True
            self.holds_images |= bool(request.plan.images)
        elif error := self._ticket_error(request):
            self._running.fail(request, error)
        else:
            self._admission.admit(request)

    def close(self) -> None:
        self._closed_at = min(self._closed_at, time.monotonic())

    def open(self) -> None:
        self._closed_at, self.holds_images = math.inf, False
        for request in sorted((each for each in self.unfinished() if each.is_held), key=lambda each: each.arrived):
            request.is_held = False
            self.admit(request)

    def unfinished(self) -> list[Request]:
        """Of all clients."""
        return [each for client in self._clients.values() for each in client.requests.values() if each.is_unfinished]

    def earlier(self) -> list[Request]:
        """The unfinished requests that arrived before the gate closed."""
        return [request for request in self.unfinished() if request.arrived <= self._closed_at]

    def _ticket_error(self, request: Request) -> RequestError | None:
        """The weights may have changed since planning checked the ticket."""
        try:
            if request.plan.ticket:
                self._tickets.check_terms(request.plan.ticket)
        except RequestError as error:
            return error
        return None

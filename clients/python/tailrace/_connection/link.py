"""What an `LLM` holds of its worker."""

from tailrace._connection.proxy import Proxy


class Link:
    """Holds one attachment, and never replaces it. `ReconnectingLink` attaches again when its attachment ends."""

    def __init__(self, proxy: Proxy) -> None:
        self.proxy = proxy  # The latest attachment, which may have ended.

    def live(self, *, wait: bool) -> Proxy:
        """The attachment on which to make a call, or EngineDeadError. `wait` says whether the caller may block."""
        self.proxy.ledger.check_alive()
        return self.proxy

    def on_llm_collected(self) -> None:
        """This runs in a finalizer, so it takes no lock."""
        self.proxy.llm_was_collected = True

    def shutdown(self) -> None:
        self.proxy.shutdown()

"""A `Ledger` with what else a result needs from its attachment, such as the vocabulary."""

from tailrace._result_parts.vocabulary import Vocabulary
from tailrace_rpc.datapath.ledger import Ledger


class AttachmentLedger(Ledger):
    def __init__(self, earlier_requests: int) -> None:
        super().__init__()
        # Each attachment numbers its requests from 1. Adding this keeps `request_id` unique after a reconnection.
        self.earlier_requests = earlier_requests
        self.vocabulary = Vocabulary()
        self.response_template_json = ""  # See `tailrace.v1.ChatFormat`.

"""Results that wait in the engine loop to be handed to a postprocessor."""

from tailrace_rpc.internal.v1.processes_pb2 import PostprocCommand

INLINE = 0  # The index of the engine loop's own postprocessor. The postprocess workers follow it.


class Outbox:
    """What has gathered for one client and one postprocessor since the last flush."""

    def __init__(self, client_number: int, postprocessor: int) -> None:
        self.postprocessor = postprocessor
        self.command = PostprocCommand(client=client_number)  # The one being filled.
        # The frame's two token columns. Appending to lists is quicker than appending to a message.
        self.output_ids: list[int] = []
        self.tokens: list[int] = []
        self.weight_version = 0  # Of all of `tokens`.
        self.approximate_bytes = 0  # Of the prompts, logprobs and error messages in `command`.
        self.acknowledged = 0  # The counter of the last frame that the client has read from this postprocessor.
        self._sealed: list[PostprocCommand] = []

    def seal(self) -> None:
        """Completes the current command, and starts a new one."""
        frame = self.command.delivery.frame
        frame.token_outputs.extend(self.output_ids)
        frame.tokens.extend(self.tokens)
        if self.weight_version and self.tokens:
            frame.weight_version = self.weight_version
        self._sealed.append(self.command)
        self.command = PostprocCommand(client=self.command.client)
        self.output_ids, self.tokens, self.approximate_bytes = [], [], 0

    def switch_version(self, weight_version: int) -> None:
        """A frame has one version for all its tokens, so those of other weights start a new frame."""
        if self.tokens:
            self.seal()
        self.weight_version = weight_version

    def take(self) -> list[PostprocCommand]:
        self.seal()
        sealed, self._sealed = self._sealed, []
        return sealed

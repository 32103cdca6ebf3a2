"""`llm.tokenizer`: the worker's tokenizer, in the caller's process."""

from typing import Any

from tailrace_rpc.v1.control_pb2 import WorkerInfo


class TokenizerCache:
    """Keeps the tokenizer of one worker instance. After a restart, even the same name may hold other files."""

    def __init__(self, trust_remote_code: bool) -> None:
        self._trust_remote_code = trust_remote_code
        self._kept: tuple[str | None, Any] = (None, None)  # An instance id, and that worker's tokenizer.

    def get(self, info: WorkerInfo) -> Any:
        instance_id, tokenizer = self._kept
        if instance_id != info.instance_id:
            tokenizer = self._load(info) if info.tokenizer else None
            self.put(info, tokenizer)
        return tokenizer

    def put(self, info: WorkerInfo, tokenizer: Any) -> None:
        self._kept = (info.instance_id, tokenizer)

    def clear(self) -> None:
        self._kept = (None, None)

    def _load(self, info: WorkerInfo) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        from tailrace_rpc.gguf.location import find_files, is_gguf
        from tailrace_rpc.gguf.tokenizer import tokenizer_arguments

        revision = info.revision if info.revision and info.tokenizer == info.model else None
        if is_gguf(info.tokenizer):
            return PreTrainedTokenizerFast(**tokenizer_arguments(find_files(info.tokenizer, revision)))
        return AutoTokenizer.from_pretrained(
            info.tokenizer, revision=revision, trust_remote_code=self._trust_remote_code
        )

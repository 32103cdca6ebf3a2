"""Adds text to one client's result frames, and ends outputs at their stop strings."""

from tailrace_executor.postproc.detokenizer import Detokenizer, Vocabulary
from tailrace_executor.postproc.stop_matcher import StopMatcher
from tailrace_rpc.internal.v1.frames_pb2 import Ending, ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.limits import INDEX_BITS, MAX_N
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_STOP, Finish


class _Output:
    def __init__(self, job: TextJob, vocabulary: Vocabulary) -> None:
        self._detokenizer = Detokenizer(vocabulary, job.skip_special_tokens)
        self._matcher = StopMatcher(list(job.stop), job.include_stop) if job.stop else None
        self._textless = frozenset(() if job.include_stop else job.end_token_ids)
        self._unarmed = job.min_tokens
        self.stop_string: str | None = None

    def add(self, token: int) -> str:
        if token in self._textless:
            return ""
        text = self._detokenizer.add(token)
        if self._matcher:
            self._unarmed -= 1
            text = self._matcher.add(text, self._detokenizer.tentative, armed=self._unarmed <= 0)
            self.stop_string = self._matcher.matched
        return text

    def rest(self) -> str:
        return (self._matcher.held if self._matcher else "") + self._detokenizer.tentative


class TextStage:
    """An output that met a stop string stays here, swallowing tokens, until the engine's own ending comes."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._outputs: dict[int, _Output] = {}

    def start(self, job: TextJob) -> None:
        assert self._vocabulary
        for index in range(job.n):
            self._outputs[job.request_id << INDEX_BITS | index] = _Output(job, self._vocabulary)

    def apply(self, frame: ResultFrame) -> None:
        """Changes `frame` in place. Outputs with no job pass through."""
        outputs = self._outputs
        if not outputs:
            return
        texts: dict[int, str] = {}
        endings: list[Ending] = []
        surplus = []
        for position, (number, token) in enumerate(zip(frame.token_outputs, frame.tokens, strict=True)):
            if (output := outputs.get(number)) is None:
                continue
            if output.stop_string is not None:
                surplus.append(position)
                continue
            if text := output.add(token):
                texts[number] = texts.get(number, "") + text
            if output.stop_string is not None:
                finish = Finish(reason=FINISH_REASON_STOP, stop_string=output.stop_string)
                endings.append(Ending(output_id=number, finish=finish))
        for position in reversed(surplus):
            del frame.token_outputs[position], frame.tokens[position]

        for ending in frame.endings:
            output = outputs.pop(ending.output_id, None)
            if output is None or output.stop_string is None:
                endings.append(ending)
                if output and (text := output.rest()):
                    texts[ending.output_id] = texts.get(ending.output_id, "") + text
        for failure in frame.failures:
            for index in range(MAX_N):
                outputs.pop(failure.request_id << INDEX_BITS | index, None)
        del frame.endings[:]
        frame.endings.extend(endings)
        frame.text_outputs.extend(texts)
        frame.texts.extend(texts.values())

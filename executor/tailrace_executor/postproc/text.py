"""Adds text and custom results to one client's result frames, and ends outputs at their stop strings."""

import traceback
from collections.abc import Callable

from grpc import StatusCode

from tailrace_executor.postproc.custom import CustomRequest, Toolkit
from tailrace_executor.postproc.detokenizer import Detokenizer
from tailrace_executor.postproc.stop_matcher import StopMatcher
from tailrace_rpc.internal.v1.frames_pb2 import Ending, ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.limits import INDEX_BITS, MAX_N
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_STOP, Finish

_TRACEBACK_CHARACTERS = 1800  # So that it fits a gRPC status too.


class _Output:
    def __init__(self, job: TextJob, toolkit: Toolkit, custom: CustomRequest | None) -> None:
        vocabulary = toolkit.vocabulary if job.detokenize else None
        self._detokenizer = Detokenizer(vocabulary, job.skip_special_tokens) if vocabulary else None
        self._matcher = StopMatcher(list(job.stop), job.include_stop) if job.stop else None
        self._textless = frozenset(() if job.include_stop else job.end_token_ids)
        self._unarmed = job.min_tokens
        self.custom = custom
        self.stop_string: str | None = None
        self.over = False  # The client has been sent its end.

    def add(self, token: int) -> str:
        if token in self._textless or not self._detokenizer:
            return ""
        text = self._detokenizer.add(token)
        if self._matcher:
            self._unarmed -= 1
            text = self._matcher.add(text, self._detokenizer.tentative, armed=self._unarmed <= 0)
            self.stop_string = self._matcher.matched
        return text

    def rest(self) -> str:
        if self.stop_string is not None or not self._detokenizer:
            return ""
        return (self._matcher.held if self._matcher else "") + self._detokenizer.tentative


class TextStage:
    """An output that ends here, by a stop string or a failure, swallows tokens until the engine's ending comes."""

    def __init__(self, toolkit: Toolkit, progress: Callable[[], None]) -> None:
        self._toolkit = toolkit
        self._progress = progress
        self._outputs: dict[int, _Output] = {}
        self._has_custom = False
        self._texts: dict[int, str] = {}  # These two gather for the frame in hand.
        self._endings: list[Ending] = []

    def start(self, job: TextJob) -> None:
        custom = CustomRequest(job, self._toolkit) if job.HasField("custom") else None
        self._has_custom |= custom is not None
        for index in range(job.n):
            self._outputs[job.request_id << INDEX_BITS | index] = _Output(job, self._toolkit, custom)

    def apply(self, frame: ResultFrame) -> list[Ending]:
        """Changes `frame` in place, and returns the outputs that ended. Outputs with no job pass through."""
        outputs = self._outputs
        if not outputs:
            return list(frame.endings)
        self._texts, self._endings = {}, []
        texts, endings = self._texts, self._endings
        failed = [failure.request_id for failure in frame.failures]
        for scores in frame.scores if self._has_custom else ():
            if (output := outputs.get(scores.output_id)) and output.custom and not scores.prompt:
                output.custom.scores[scores.output_id % MAX_N].add(scores.rows)
        numbers, ends = frame.token_outputs[:], {ending.output_id: ending for ending in frame.endings}
        last = {number: position for position, number in enumerate(numbers)} if ends else {}
        surplus = []
        for position, (number, token) in enumerate(zip(numbers, frame.tokens[:], strict=True)):
            if (output := outputs.get(number)) is None:
                continue
            if output.over:
                surplus.append(position)
                continue
            text, finish = output.add(token), None
            if output.stop_string is not None:
                finish = Finish(reason=FINISH_REASON_STOP, stop_string=output.stop_string)
            elif number in ends and last[number] == position:
                finish = ends[number].finish
            if finish or output.custom:
                self._advance(frame, number, [token], text, finish)
            elif text:
                texts[number] = texts.get(number, "") + text
        for position in reversed(surplus):
            del frame.token_outputs[position], frame.tokens[position]

        for number, ending in ends.items():
            if number not in outputs:
                endings.append(ending)
                continue
            if not outputs[number].over:
                self._advance(frame, number, [], "", ending.finish)
            del outputs[number]
        for number in (request_id << INDEX_BITS | index for request_id in failed for index in range(MAX_N)):
            outputs.pop(number, None)
        del frame.endings[:]
        frame.endings.extend(ending for ending in endings if ending.finish.reason)
        frame.text_outputs.extend(texts)
        frame.texts.extend(texts.values())
        return endings

    def _advance(self, frame: ResultFrame, number: int, tokens: list[int], text: str, finish: Finish | None) -> None:
        output = self._outputs[number]
        text += output.rest() if finish else ""
        if text:
            self._texts[number] = self._texts.get(number, "") + text
        if output.custom:
            try:
                if result := output.custom.advance(number % MAX_N, tokens, text, finish):
                    frame.results.add(output_id=number, result=result)
            except BaseException as error:
                self._fail(frame, number >> INDEX_BITS, output.custom.name, error)
                return
            finally:
                self._progress()
        if finish:
            output.over = True
            self._endings.append(Ending(output_id=number, finish=finish))

    def _fail(self, frame: ResultFrame, request_id: int, name: str, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error)).encode(errors="replace").decode()
        message = f"post-processor {name!r} failed:\n{trace[-_TRACEBACK_CHARACTERS:]}"
        frame.failures.add(request_id=request_id, code=StatusCode.INTERNAL.value[0], message=message)
        for number in range(request_id << INDEX_BITS, request_id + 1 << INDEX_BITS):
            if (output := self._outputs.get(number)) and not output.over:
                output.over = True
                self._endings.append(Ending(output_id=number))

"""An engine that leaves out logits, hidden states or logprobs fails that request, and no caller reads stale memory."""

from dataclasses import replace

import numpy as np
import pytest
from grpc import StatusCode

from tailrace import LLM, AdditionalModelOutput, RequestError, SamplingParams
from tailrace_executor.engine import logprob_rows
from tests.engines import EchoEngine
from tests.serving import serving

pytestmark = pytest.mark.warm_start

FIRST_ONLY, UNWRITTEN, HALF_WRITTEN, TOO_WIDE, TOO_FEW, TOO_MANY, UNANNOUNCED, NO_HIDDEN_STATES = range(1, 9)
HIDDEN, HIDDEN_OF_OUTPUT = (
    {"additional_model_outputs": [AdditionalModelOutput("hidden_states", each)]} for each in (True, False)
)


class CarelessEngine(EchoEngine):
    """A prompt's first token chooses the mistake."""

    def add(self, request):
        if request.prompt[0] == NO_HIDDEN_STATES:
            request = replace(request, context_hidden_states=None, generation_hidden_states=None)
        super().add(request)

    def write_logits(self, rows, tokens):
        if abs(tokens[0]) == UNWRITTEN:
            rows.next_rows(len(tokens))
        elif tokens[0] == HALF_WRITTEN:
            memory = np.frombuffer(rows.next_rows(len(tokens)), np.uint8)
            memory[: len(memory) // 2] = 0
        else:
            super().write_logits(rows, tokens)

    def step(self):
        mistakes = {number: each.prompt[0] for number, each in (self._waiting | self._requests).items()}
        output = super().step()
        for number, mistake in mistakes.items():
            if mistake == FIRST_ONLY:
                self._with_extras.pop(number, None)
            elif mistake == UNANNOUNCED:
                output.prefilled.pop(number, None)
            for table in (output.logprobs, output.prompt_logprobs):
                if number in table and mistake == TOO_WIDE:
                    table[number] = logprob_rows([[0] * 9], [[0.0] * 9], [1])
                elif number in table and mistake in (TOO_FEW, TOO_MANY):
                    table[number] = table[number][:-1] if mistake == TOO_FEW else np.tile(table[number], 2)
        return output


@pytest.fixture(scope="module", params=["zmq", "grpc"])
def llm(request):
    engine = "tests.executor.worker.results.test_step_check:CarelessEngine"
    with (
        serving("--model", "{}", "--engine", engine, "--skip-tokenizer-init") as server,
        LLM.connect(server.address, transport=request.param) as llm,
    ):
        yield llm


@pytest.mark.parametrize(
    ("mistake", "options", "cause"),
    [
        (FIRST_ONLY, {"return_generation_logits": True}, "gave only 1 of 2 rows for return_generation_logits"),
        (FIRST_ONLY, {"logprobs": 1}, "gave only 1 of 2 rows for logprobs"),
        (UNWRITTEN, {"return_generation_logits": True}, "took rows for return_generation_logits, and left them"),
        (UNWRITTEN, {"return_context_logits": True}, "took rows for return_context_logits, and left them"),
        (HALF_WRITTEN, {"return_context_logits": True, "logits_dtype": "float16"}, "left them unwritten"),
        (NO_HIDDEN_STATES, HIDDEN, "ignores additional_model_outputs with gather_context"),
        (NO_HIDDEN_STATES, HIDDEN_OF_OUTPUT, "ignores additional_model_outputs$"),
        (UNWRITTEN, HIDDEN, "took rows for additional_model_outputs with gather_context, and left them"),
        (UNWRITTEN, HIDDEN_OF_OUTPUT, "took rows for additional_model_outputs, and left them"),
        (TOO_WIDE, {"logprobs": 1}, "gave rows that do not fit logprobs=1"),
        (TOO_WIDE, {"prompt_logprobs": 1}, "gave rows that do not fit prompt_logprobs=1"),
        (TOO_FEW, {"prompt_logprobs": 1}, "gave only 39 of 40 rows for prompt_logprobs"),
        (TOO_MANY, {"prompt_logprobs": 256}, "gave 80 rows of prompt_logprobs for 40 positions"),
    ],
)
def test_the_request_fails_and_its_neighbour_does_not(llm, mistake, options, cause):
    params = SamplingParams(max_tokens=3, **options)
    bad, good = (llm.generate_async([token] * 40, params) for token in (mistake, 100))
    with pytest.raises(RequestError, match=f"^this worker's engine .*{cause}") as caught:
        bad.result(20)
    assert caught.value.code == StatusCode.FAILED_PRECONDITION
    assert bad.outputs[0].length == (mistake == FIRST_ONLY) and bad.context_logits is None
    assert bad.outputs[0].additional_context_outputs is None
    assert good.result(20).outputs[0].token_ids == [100] * 3


def test_context_logits_arrive_even_if_the_engine_never_says_that_the_prompt_is_done(llm):
    result = llm.generate([UNANNOUNCED, 9], SamplingParams(max_tokens=2, return_context_logits=True))
    assert result.context_logits[:, 0].tolist() == [UNANNOUNCED, 9]

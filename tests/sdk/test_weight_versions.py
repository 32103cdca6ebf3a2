"""Results say which version of the weights made each token. The scripted engine's tokens choose its version."""

import json
import pickle
from types import SimpleNamespace

import pytest

from tailrace import RequestError, SamplingParams
from tailrace_executor.postproc.service import _read_commands
from tailrace_rpc.datapath.ledger import OutputState
from tailrace_rpc.internal.v1.processes_pb2 import PostprocCommand
from tests.engines import VERSIONS
from tests.helpers import wait_until
from tests.tools.http_api.servers import events_of, http_in_front_of

pytestmark = pytest.mark.warm_start

# A trainer may go back to a lower version, even to 0.
PROMPT = [100, 101, VERSIONS[4], 102, 103, VERSIONS[0], VERSIONS[7], VERSIONS[2], 104]
EXPECTED = [0, 0, 4, 4, 4, 0, 7, 2, 2]


@pytest.mark.parametrize("options", [{}, {"detokenize": False}, {"n": 2, "best_of": 3, "temperature": 1}])
def test_each_token_has_its_own_even_if_they_are_sent_together(echo, options):
    result = echo.generate(PROMPT, SamplingParams(max_tokens=len(PROMPT), logprobs=0, **options))
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert each.weight_version == each.to_dict()["weight_version"] == 2
        for output in each.outputs:
            assert output.token_ids == PROMPT and len(output.logprobs) == len(PROMPT)
            assert output.weight_versions == output.to_dict()["weight_versions"] == EXPECTED
    after = echo.generate([5], SamplingParams(max_tokens=2))
    assert (after.weight_version, after.outputs[0].weight_versions) == (0, [0, 0])


def test_each_step_of_a_stream_agrees_with_its_tokens_and_text_is_unharmed(echo):
    for step in echo.generate_async(PROMPT, SamplingParams(max_tokens=len(PROMPT)), streaming=True):
        (output,) = step.outputs
        assert (
            output.weight_versions == EXPECTED[: output.length] and step.weight_version == EXPECTED[output.length - 1]
        )
    assert output.length == len(PROMPT) and output.text == echo.tokenizer.decode(PROMPT)


def test_a_result_with_no_token_has_none(echo):
    result = echo.generate_async([])
    with pytest.raises(RequestError):
        result.result(20)
    assert result.weight_version is None and result.outputs[0].weight_versions == []


def test_an_output_that_ended_before_a_rollback_does_not_give_the_results_version(echo):
    result = echo.generate([VERSIONS[5], VERSIONS[1]], SamplingParams(max_tokens=2, n=2, temperature=1))
    del result.outputs[0]._output.tokens[1:]
    assert [output.weight_versions for output in result.outputs] == [[5], [5, 1]] and result.weight_version == 1


def test_a_pickle_from_before_versions_and_hidden_states_loads():
    old = object.__new__(OutputState)
    old.tokens = [5, 6]
    loaded = pickle.loads(pickle.dumps(old))
    assert list(loaded.version_runs(0, len(loaded.tokens))) == [(0, 2, 0)] and loaded.hidden_states is None


def test_a_postprocess_worker_merges_only_frames_of_one_version():
    sent = [([1], 0), ([2], 0), ([3], 5), ([], 0), ([4], 5), ([5], 0)]
    commands = (PostprocCommand(delivery={"frame": {"tokens": each, "weight_version": v}}) for each, v in sent)
    frames = (SimpleNamespace(payload=each.SerializeToString(), after_gap=False) for each in commands)
    merged = [each.delivery.frame for each in _read_commands(SimpleNamespace(receive=lambda: next(frames, None)))]
    assert [(each.tokens, each.weight_version) for each in merged] == [([1, 2], 0), ([3, 4], 5), ([5], 0)]


def test_an_http_response_has_it_and_so_has_a_streams_last_chunk(echo_servers):
    with http_in_front_of(echo_servers(0).address) as api:
        wait_until(api.is_healthy, 60)
        asked = {"model": "", "prompt": PROMPT, "max_tokens": len(PROMPT)}
        assert api.post(**asked).json()["weight_version"] == 2
        chat = api.client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}], max_tokens=1)
        assert chat.weight_version == 0
        *chunks, last, _ = events_of(api.post(**asked, stream=True))
        assert chunks and not any("weight_version" in each for each in chunks)
        assert json.loads(last)["weight_version"] == 2

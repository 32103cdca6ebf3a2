"""Finished results and errors are plain data: they can be pickled, deep-copied and turned into dicts."""

import asyncio
import base64
import copy
import gc
import json
import math
import pickle
import pickletools

import pytest
import torch
from grpc import StatusCode

from tailrace import (
    LLM,
    BatchError,
    CompletionOutput,
    LoadError,
    LogprobTensors,
    PostprocParams,
    RequestError,
    RequestOutput,
    SamplingParams,
    Timings,
)
from tests.helpers import FOREVER, arenas, script, scripted_llm, wait_until
from tests.serving import scripted_flags, serving

pytestmark = pytest.mark.warm_start

EVERYTHING = {"logprobs": 2, "prompt_logprobs": 1, "return_context_logits": True, "return_generation_logits": True}
FULL = SamplingParams(max_tokens=3, n=2, temperature=1, **EVERYTHING)
COPIERS = [copy.deepcopy, *(lambda value, p=p: pickle.loads(pickle.dumps(value, p)) for p in (2, 4, 5))]


def test_a_copy_has_everything_and_shares_no_memory(echo):
    (result,) = echo.generate(["Water turns"], FULL, use_tqdm=False, postproc_params=PostprocParams("give", "bytes"))
    result.label = "the caller's own"
    expected = result.to_dict(logits=True)
    for copier in COPIERS:
        other = copier(copier(result))
        assert type(other) is RequestOutput and other.to_dict(logits=True) == expected and other.label == result.label
        assert repr(other) == repr(result) and other.outputs[1].postprocess_result == b"\xff\x00"
        pairs = zip(other.outputs[0].prompt_logprob_tensors, result.outputs[0].prompt_logprob_tensors, strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
        alone = copier(result.outputs[1])
        assert alone.to_dict(logits=True) == expected["outputs"][1]
        for tensor in (other.context_logits, other.outputs[0].generation_logits, alone.generation_logits):
            tensor.fill_(-7)
        assert (other.context_logits == -7).all() and (result.context_logits != -7).all()
        assert all((output.generation_logits != -7).all() for output in result.outputs)


def test_a_copy_can_be_waited_for_iterated_and_aborted(echo):
    async def wait_for(result):
        return await result

    other = copy.deepcopy(echo.generate([5, 6], SamplingParams(max_tokens=3)))
    other.abort()
    assert other.result() is asyncio.run(wait_for(other)) is other and not other.aborted()
    assert [step.outputs[0].token_ids_diff for step in other] == [[5, 6, 5]]


def test_a_pickle_names_nothing_that_belongs_to_a_connection(echo):
    data = pickle.dumps(echo.generate([5] * 40, SamplingParams(prompt_logprobs=256, return_context_logits=True)))
    names = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert "tailrace._results" in names and not names & {"Proxy", "AttachmentLedger", "Vocabulary", "MappedRegion"}
    assert {kind.__module__ for kind in (RequestOutput, CompletionOutput, LogprobTensors)} == {"tailrace._results"}


def test_a_copy_does_not_keep_shared_memory():
    gc.collect()
    before = set(arenas())
    with scripted_llm() as llm:
        other = copy.deepcopy(llm.generate([5] * 40, SamplingParams(prompt_logprobs=256, return_context_logits=True)))
        assert set(arenas()) > before
    del llm
    wait_until(lambda: set(arenas()) <= before)
    assert (other.context_logits == 5).all() and len(other.outputs[0].prompt_logprobs) == 40


def test_an_unfinished_result_says_to_wait(echo):
    result = echo.generate_async([5], SamplingParams(max_tokens=4000, return_generation_logits=True), streaming=True)
    next(result)
    for copier in COPIERS:
        for unfinished in (result, result.outputs[0]):
            with pytest.raises(TypeError, match=r"has not finished; wait for .*result\(\)"):
                copier(unfinished)
    assert copy.copy(result).outputs is result.outputs and copy.copy(result.outputs[0]).length
    assert not result.to_dict()["finished"] and result.timings.finished is None
    result.abort()
    output = copy.deepcopy(result.result()).outputs[0]
    assert output.finish_reason == "cancelled" and len(output.generation_logits) == output.length > 0


def test_the_last_step_of_a_stream_can_be_copied(echo):
    *_, last = echo.generate_async("Water turns", SamplingParams(max_tokens=9), streaming=True)
    other = pickle.loads(pickle.dumps(last))
    assert other.to_dict() == last.to_dict() and other.outputs[0].text_diff == last.outputs[0].text_diff


def test_a_failed_result_keeps_its_error(echo):
    result = echo.generate_async([], SamplingParams(**EVERYTHING))
    with pytest.raises(RequestError):
        result.result()
    for copier in COPIERS:
        other = copier(result)
        with pytest.raises(RequestError, match="the prompt is empty"):
            other.result()
        assert other.to_dict(logits=True) == result.to_dict(logits=True)
    assert result.to_dict()["error"]["code"] == "INVALID_ARGUMENT"


def test_errors_are_copied_whole(echo):
    with pytest.raises(BatchError) as caught:
        echo.generate([[5], [], [6]], FULL, use_tqdm=False)
    for copier in COPIERS:
        error = copier(caught.value)
        assert (type(error), str(error), error.code) == (BatchError, str(caught.value), StatusCode.INVALID_ARGUMENT)
        assert error.results[1] is None and (error.results[2].context_logits == 6).all()
        assert (error.errors[1].row, str(error.errors[1])) == (1, str(caught.value.errors[1]))
        load_error = copier(LoadError("no weights", "Traceback"))
        assert (type(load_error), str(load_error), load_error.worker_traceback) == (
            LoadError,
            "no weights",
            "Traceback",
        )


def test_to_dict_is_strict_json(echo):
    result = echo.generate("Water turns", FULL, postproc_params=PostprocParams("give", "bytes"))
    result.context_logits[0, 3] = -math.inf
    brief, full = result.to_dict(), result.to_dict(logits=True)
    assert [json.loads(json.dumps(each, allow_nan=False)) for each in (brief, full)] == [brief, full]
    assert "context_logits" not in brief and "generation_logits" not in brief["outputs"][0]
    assert full["context_logits"][0][3] is None and len(full["outputs"][1]["generation_logits"]) == 3
    output, token = brief["outputs"][0], result.prompt_token_ids[0]
    assert (brief["prompt"], output["text"], output["finish_reason"]) == ("Water turns", "Water turnsWater", "length")
    assert output["logprobs"][0][0] == {"token_id": token, "logprob": -1, "rank": 1, "decoded_token": "Water"}
    assert base64.b64decode(output["postprocess_result"]["base64"]) == b"\xff\x00"


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_timings_tell_queueing_from_prefill_and_decoding(transport):
    """Only lower bounds are checked: each step sleeps, and a busy machine can only add to that."""
    flags = [*scripted_flags(pace=0.02), "--max-batch-size", 1]
    with serving(*flags) as server, LLM.connect(server.address, transport=transport) as llm:
        first = llm.generate_async([5], SamplingParams(max_tokens=FOREVER), streaming=True)
        next(first)
        second, never = (llm.generate_async([6], SamplingParams(max_tokens=3)) for _ in range(2))
        enough = first.outputs[0].length + 20
        next(step for step in first if step.outputs[0].length > enough)
        assert second.timings == Timings(None, None, None)
        never.abort()
        assert never.result().timings.first_token is None and never.timings.finished > 0
        first.abort()
        timings = second.result().timings
    assert 0.1 < timings.queued < timings.first_token <= timings.finished
    assert timings.first_token - timings.queued >= 0.02
    assert copy.deepcopy(second).timings == timings == Timings(**second.to_dict()["timings"])


def test_results_pass_through_multiprocessing_and_a_data_loader(echo_servers):
    source = """
        import copy, multiprocessing, torch
        params = SamplingParams(max_tokens=2, logprobs=0, return_generation_logits=True)
        llm = LLM.connect(sys.argv[1])
        results = llm.generate(["Water", " turns"], params, use_tqdm=False)

        def show(results):
            outputs = [each.outputs[0] for each in results]
            print([(o.logprobs[0][o.token_ids[0]].decoded_token, len(o.generation_logits)) for o in outputs])

        show(torch.utils.data.DataLoader(results, batch_size=None, num_workers=1, multiprocessing_context="fork"))
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                show(pool.map(copy.copy, results))
    """
    with script(source, echo_servers(0).address) as program:
        assert program.communicate(timeout=120)[0] == "[('Water', 2), (' turns', 2)]\n" * 3


def test_an_llm_says_what_to_do_instead_of_pickling_it(echo):
    for copier in COPIERS:
        with pytest.raises(TypeError, match=r"an LLM cannot be pickled .* LLM\.connect"):
            copier(echo)
    assert copy.copy(echo).generate([5]).finished

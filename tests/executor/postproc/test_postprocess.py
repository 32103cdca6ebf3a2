"""Custom output and the pool. The suites for requests and streaming also run with and without the pool."""

import functools
import os
import signal

import psutil
import pytest
from grpc import StatusCode
from openai.types.chat import ChatCompletionChunk

from tailrace import LoadError, PostprocParams, RequestError, SamplingParams
from tests import post_processors
from tests.helpers import FOREVER, GPT2, idle_stats, is_gone, script, scripted_llm, wait_until
from tests.post_processors import POST_PROCESSORS

pytestmark = pytest.mark.warm_start

WHOAMI = PostprocParams("whoami")


def results(llm, prompt, name, args=None, **options):
    output = llm.generate_async(
        prompt, SamplingParams(**options), streaming=True, postproc_params=PostprocParams(name, args)
    )
    output.result()  # However far behind the reader is, it gets each result.
    return [each.postprocess_result for step in output for each in step.outputs if each.postprocess_result is not None]


def test_a_streaming_request_has_one_call_for_each_token(echo):
    calls = results(echo, "one two three four", "show", {"a": [1]}, stop="ree", logprobs=0)
    assert [(call["text"], call["diff"], call["last"], call["tokens"], call["logprobs"]) for call in calls] == [
        ("one", "one", "one", 1, 1),
        ("one two", " two", " two", 2, 2),
        ("one two th", " th", " three", 3, 3),
    ]
    assert [call["end"] for call in calls] == [[None, None], [None, None], ["stop", "ree"]]
    assert [call["state"] for call in calls] == [[True, 4], [False, 4], [False, 4]] and calls[0]["args"] == {"a": [1]}


def test_a_reader_that_keeps_up_gets_each_result_once_too(echo):
    output = echo.generate_async(
        "one two", SamplingParams(max_tokens=40), streaming=True, postproc_params=PostprocParams("show")
    )
    assert [step.outputs[0].postprocess_result["tokens"] for step in output] == list(range(1, 41))


def test_without_streaming_there_is_one_call_for_each_output(echo):
    plain, custom = echo.generate(
        ["one", "one two"], SamplingParams(max_tokens=3, n=2), postproc_params=[None, PostprocParams("show")]
    )
    assert plain.outputs[0].postprocess_result is None
    seen = [(each["index"], each["diff"], each["state"][0]) for each in (o.postprocess_result for o in custom.outputs)]
    assert seen == [(0, "one twoone", True), (1, "one twoone", False)]


def test_an_abort_gets_a_last_call(echo):
    output = echo.generate_async(
        "one", SamplingParams(max_tokens=FOREVER), streaming=True, postproc_params=PostprocParams("show")
    )
    next(output).abort()
    last = output.result().outputs[0]
    if echo.info.transport == "zmq":  # Over gRPC an abort cancels the call, and nothing more can come.
        assert last.postprocess_result["end"] == ["cancelled", None] and last.postprocess_result["text"] == last.text
    assert last.finish_reason == "cancelled"


@pytest.mark.parametrize(("kind", "value"), [("bytes", b"\xff\x00"), ("text", "é"), ("empty", ""), ("none", None)])
def test_bytes_and_text_keep_their_type(echo, kind, value):
    output = echo.generate([5], SamplingParams(detokenize=False), postproc_params=PostprocParams("give", kind))
    assert output.outputs[0].postprocess_result == value and output.outputs[0].text == ""


def test_results_that_together_pass_the_size_of_a_frame(echo):
    with scripted_llm(post_processors=POST_PROCESSORS) as llm:
        output = llm.generate([5], SamplingParams(max_tokens=1, n=100), postproc_params=PostprocParams("give", "large"))
    assert [len(each.postprocess_result) for each in output.outputs] == [900_000] * 100
    assert [len(each) for each in results(echo, [5], "give", "large", max_tokens=12)] == [900_000] * 12


@pytest.mark.parametrize(
    ("name", "args", "message", "code"),
    [
        (
            "misbehave",
            None,
            r"(?s)'misbehave' failed:.*post_processors.py.*in misbehave.*KeyError: 'no such luck'",
            "INTERNAL",
        ),
        ("misbehave", "exit", "SystemExit: 3", "INTERNAL"),
        ("misbehave", "cancel", "CancelledError", "INTERNAL"),
        ("give", "set", "not JSON serializable", "INTERNAL"),
        ("give", "big", "the limit for one call", "INTERNAL"),
        ("nobody", None, r"names 'nobody'; post_processors has \['give'", "INVALID_ARGUMENT"),
        ("give", object(), "postproc_params is not valid", "INVALID_ARGUMENT"),
    ],
)
def test_a_post_processor_that_fails_ends_only_its_request_with_the_traceback(echo, name, args, message, code):
    others = [echo.generate_async("one two", SamplingParams(max_tokens=30)) for _ in range(4)]
    with pytest.raises(RequestError, match=message) as caught:
        results(echo, "one", name, args, max_tokens=FOREVER, n=2)
    assert caught.value.code == StatusCode[code]
    assert [other.result().outputs[0].text for other in others] == ["one two" * 15] * 4
    idle_stats(echo)


def test_openai_chunks_parse_with_openais_own_types(echo):
    body = "".join(results(echo, "one 🦀 two", "openai", {"model": "m", "include_usage": True}, max_tokens=6, n=2))
    *events, done, rest = body.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = [
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events
    ]
    expected = echo.generate("one 🦀 two", SamplingParams(max_tokens=6))
    for index in (0, 1):
        choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.delta.content or "" for choice in choices) == expected.outputs[0].text
        assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
        assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert {(chunk.id, chunk.model) for chunk in chunks} == {(last.id, "m")}
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(expected.prompt_token_ids), 12)


@pytest.mark.cold_start
def test_the_pool_shares_the_work_and_imports_no_torch():
    functions = {"whoami": post_processors.whoami, "openai": POST_PROCESSORS["openai"]}
    with scripted_llm(postprocess_tokenizer_dir=GPT2, num_postprocess_workers=2, post_processors=functions) as llm:
        calls = [results(llm, [15496], "whoami", max_tokens=5) for _ in range(4)]
        assert llm.generate([15496], SamplingParams(max_tokens=1)).outputs[0].text == "Hello"
        assert all(own == own[:1] * 5 and not own[0]["torch"] for own in calls)
        assert {own[0]["pid"] for own in calls} == set(llm.info.pids[1:]) and len(llm.info.pids) == 3
        assert llm.get_totals()["finished"] == {"stop": 0, "length": 5, "cancelled": 0, "not_finished": 0, "error": 0}
    wait_until(lambda: all(map(is_gone, llm.info.pids)), 2)


@pytest.mark.cold_start
@pytest.mark.parametrize("fate", ["killed", "stopped", "hung"])
def test_a_postprocess_worker_that_dies_or_hangs_fails_only_its_own_requests_and_is_replaced(fate):
    with scripted_llm(pace=0.01, num_postprocess_workers=2, post_processors=POST_PROCESSORS, stall_timeout=3) as llm:
        endless = SamplingParams(max_tokens=2000, return_generation_logits=True)
        outputs = [llm.generate_async([5], endless, streaming=True, postproc_params=WHOAMI) for _ in range(4)]
        pids = [next(output).outputs[0].postprocess_result["pid"] for output in outputs]
        victim = pids[0]
        if fate == "hung":
            outputs.append(
                llm.generate_async([5], endless, streaming=True, postproc_params=PostprocParams("misbehave", "hang"))
            )
            pids.append(victim)
        else:
            os.kill(victim, signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        for output in [output for output, pid in zip(outputs, pids, strict=True) if pid == victim]:
            with pytest.raises(
                RequestError, match=f"pid {victim}.* {'SIGKILL' if fate == 'killed' else 'no progress'}"
            ):
                output.result(30)
        for output in [output for output, pid in zip(outputs, pids, strict=True) if pid != victim]:
            output.abort()
            assert output.result(30).outputs[0].finish_reason == "cancelled"
        wait_until(lambda: len(set(llm.info.pids) - {victim}) == 3 and is_gone(victim))
        assert {results(llm, [5], "whoami")[0]["pid"] for _ in range(2)} == set(llm.info.pids[1:])
        del outputs, output
        wait_until(lambda: not llm.get_totals()["logitsBytes"])


@pytest.mark.cold_start
def test_requests_wait_for_the_replacement_of_the_only_postprocess_worker():
    with scripted_llm(num_postprocess_workers=1, post_processors=POST_PROCESSORS) as llm:
        worker = psutil.Process(llm.info.pids[0])
        os.kill(victim := llm.info.pids[1], signal.SIGKILL)
        (successor,) = wait_until(lambda: [child.pid for child in worker.children() if child.pid != victim])
        assert llm.generate([5], postproc_params=WHOAMI).outputs[0].postprocess_result["pid"] == successor


@pytest.mark.cold_start
def test_a_function_that_the_worker_cannot_import_is_refused_with_advice():
    def nested(*arguments):
        pass

    for function in (lambda *arguments: None, nested, functools.partial(post_processors.show), "__main__:f"):
        with pytest.raises(ValueError, match="define it with `def` at the top level of a module"):
            scripted_llm(post_processors={"mine": function})
    source = """
        def mine(*arguments):
            pass
        try:
            scripted_llm(post_processors={"mine": mine})
        except ValueError as error:
            print(error)
    """
    with script(source) as program:
        assert "post_processors['mine'] is __main__:mine" in program.communicate()[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_name_that_does_not_import_fails_the_load(workers):
    with pytest.raises(LoadError, match="cannot import post-processor 'mine' 'json:nothing'"):
        scripted_llm(post_processors={"mine": "json:nothing"}, num_postprocess_workers=workers)

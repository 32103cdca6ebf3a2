"""`Logprob.decoded_token`, and the GetVocabulary method behind it."""

import asyncio
import copy
import pickle
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from tokenizers import Tokenizer, decoders, models, normalizers

from tailrace import LLM, Logprob, PostprocParams, RequestError, SamplingParams
from tailrace._result_parts import vocabulary
from tailrace_executor.worker.services.vocabulary import VocabularyService, token_texts
from tailrace_rpc.control import methods
from tailrace_rpc.limits import PAGE_BYTES
from tests.helpers import SMOL, script, scripted_llm, wait_until

pytestmark = pytest.mark.warm_start

SCORED = SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0)
each_transport = pytest.mark.parametrize("transport", ["zmq", "grpc"])


def texts(positions):
    return [next(iter(position.values())).decoded_token for position in positions]


@pytest.fixture
def address(echo_servers):
    return echo_servers(0).address


@pytest.fixture
def gate(monkeypatch):
    """Holds every fetch of a vocabulary back until `gate.open` is set, and counts them."""
    gate, fetch = SimpleNamespace(open=threading.Event(), fetches=0), vocabulary._fetch_texts

    def held_back(channel):
        gate.fetches += 1
        assert gate.open.wait(60)
        return fetch(channel)

    monkeypatch.setattr(vocabulary, "_fetch_texts", held_back)
    yield gate
    gate.open.set()


def test_a_custom_post_processor_sees_it_too(echo):
    (output,) = echo.generate("Hello there", SCORED, postproc_params=PostprocParams("spell")).outputs
    assert output.postprocess_result == ["Hello", " there"]


def test_every_entry_has_its_tokens_text(echo):
    output = echo.generate("Water turns<|im_end|>", SCORED).outputs[0]
    assert texts(output.logprobs) == ["Water", " turns"]
    assert texts(output.prompt_logprobs) == [" turns", "<|im_end|>", "Water"]
    for token, each in output.logprobs[0].items():
        assert each.decoded_token == echo.tokenizer.decode([token])
    steps = echo.generate_async("Water turns", SCORED, streaming=True)
    assert [text for step in steps for text in texts(step.outputs[0].logprobs_diff)] == ["Water", " turns"]


def test_it_is_none_without_text(echo, caplog):
    assert texts(echo.generate("Water", replace(SCORED, detokenize=False)).outputs[0].logprobs) == [None, None]
    with scripted_llm() as llm:
        assert texts(llm.generate([5], SCORED).outputs[0].logprobs) == [None, None] and not caplog.records
        with pytest.raises(RequestError, match="no tokenizer") as caught:
            llm._channel.call(methods.GET_VOCABULARY, methods.GET_VOCABULARY.request())
        assert caught.value.code == StatusCode.FAILED_PRECONDITION


def test_code_and_pickles_from_before_the_field_still_work():
    named = Logprob(-1.0, 1, "a")
    assert named == Logprob(-1.0, 1) != Logprob(-1.0, 2) and hash(named) == hash(Logprob(-1.0, 1))
    assert pickle.loads(pickle.dumps(named)).decoded_token == copy.deepcopy(named).decoded_token == "a"
    old = pickle.loads(b"\x80\x02ctailrace_rpc.logprobs\nLogprob\n)\x81](G\xbf\xf0\x00\x00\x00\x00\x00\x00K\x01eb.")
    assert old == named and old.decoded_token is None


@pytest.mark.cold_start
def test_it_is_right_after_shutdown_and_pickling_with_no_tokenizer_in_the_process(address):
    source = """
        import pickle
        for transport in ("zmq", "grpc"):
            with LLM.connect(sys.argv[1], transport=transport) as llm:
                result = llm.generate(" turns", SamplingParams(max_tokens=1, logprobs=0))
            data = pickle.dumps(result)
            for each in (result, pickle.loads(data)):
                print([entry.decoded_token for entry in each.outputs[0].logprobs[0].values()], len(data) < 5000)
        print({"tokenizers", "transformers", "torch"} & set(sys.modules))
    """
    with script(source, address) as program:
        assert program.communicate(timeout=60)[0] == "[' turns'] True\n" * 4 + "set()\n"


def test_it_is_right_after_an_owned_worker_has_ended():
    with scripted_llm(tokenizer=SMOL) as llm:
        result = llm.generate("Water turns", SCORED)
    assert texts(result.outputs[0].logprobs) == ["Water", " turns"]


@each_transport
def test_tensors_do_not_wait_for_the_one_fetch(address, transport, gate):
    with LLM.connect(address, transport=transport) as llm:
        llm.generate("Water"), llm.generate("Water", replace(SCORED, detokenize=False))
        assert not llm._proxy.ledger.vocabulary.is_fetching
        results = llm.generate(["Water"] * 3, SCORED, use_tqdm=False)
        assert results[0].outputs[0].logprob_tensors.top_token_ids.shape == (2, 2)
        gate.open.set()
        assert texts(results[2].outputs[0].logprobs) == texts(llm.generate("Water", SCORED).outputs[0].logprobs)
        assert gate.fetches == 1


def test_a_coroutine_waits_for_the_fetch_without_blocking_its_loop(address, gate):
    async def main(llm):
        results = [llm.generate_async("Water", SCORED) for _ in range(2)]
        cancelled, waiting = (asyncio.ensure_future(each.aresult()) for each in results)
        await llm.generate_async("Water", SamplingParams(max_tokens=20))
        assert results[1].finished and not waiting.done()
        cancelled.cancel()
        await asyncio.wait([cancelled])
        gate.open.set()
        return texts((await waiting).outputs[0].logprobs)

    with LLM.connect(address) as llm:
        assert asyncio.run(main(llm)) == ["Water", "Water"]


def test_a_worker_that_lacks_the_method_gives_none_and_one_warning(address, monkeypatch, caplog):
    monkeypatch.setattr(methods, "GET_VOCABULARY", replace(methods.GET_VOCABULARY, name="Inference/Absent"))
    with LLM.connect(address) as llm:
        assert [texts(llm.generate("Water", SCORED).outputs[0].logprobs) for _ in range(2)] == [[None, None]] * 2
    assert ["too old" in message for message in caplog.messages] == [True]


def test_a_fetch_that_fails_is_tried_again(address, monkeypatch):
    def fail(channel):
        monkeypatch.undo()
        raise RequestError("a hiccup", StatusCode.UNAVAILABLE)

    with LLM.connect(address) as llm:
        monkeypatch.setattr(vocabulary, "_fetch_texts", fail)
        llm.generate("Water", SCORED)
        wait_until(lambda: not llm._proxy.ledger.vocabulary.is_fetching)
        assert texts(llm.generate("Water", SCORED).outputs[0].logprobs) == ["Water", "Water"]


def test_the_pages_cover_the_vocabulary(echo):
    def page(first):
        return echo._channel.call(methods.GET_VOCABULARY, methods.GET_VOCABULARY.request(first_token_id=first))

    assert page(0).more and page(0).texts[2] == "<|im_end|>"
    assert (len(page(49150).texts), page(49150).more, len(page(49152).texts)) == (2, False, 0)
    with pytest.raises(RequestError, match="first_token_id must be from 0 to 49152, not 49153"):
        page(49153)


def sentencepiece(pieces):
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Prepend("▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("letter", ["a", "<0x61>"])
def test_a_sentencepiece_token_keeps_its_space(letter):
    tokenizer = sentencepiece(["▁", letter, "▁the", "<0x0A>", "<0xE2>"])
    assert token_texts(tokenizer, 6) == [" ", "a", " the", "\n", "\ufffd", ""]


def test_long_tokens_make_shorter_pages():
    backend = sentencepiece(["▁", "a", *(f"{number:1000}" for number in range(3000))])
    loaded = SimpleNamespace(
        postprocess_tokenizer=SimpleNamespace(backend=backend), info=SimpleNamespace(vocab_size=3002)
    )
    service = VocabularyService(SimpleNamespace(loop=SimpleNamespace(loaded=loaded), spawn=asyncio.create_task))
    page = asyncio.run(service.get_vocabulary(methods.GET_VOCABULARY.request()))
    assert page.more and PAGE_BYTES // 4 < page.ByteSize() <= PAGE_BYTES

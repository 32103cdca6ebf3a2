"""Whole steps of a model with Llama 3 8B's layers, on a fake GPU that counts launches and waits."""

import mmap
import random

import pytest
import torch
from transformers import AutoConfig

from tailrace import LoadError
from tailrace_executor.engine import LogitsRows, Sampling, SequenceRequest
from tailrace_executor.engine.model import sizing
from tailrace_executor.steering.rules import OutputSteering, make_rules
from tailrace_rpc.sampling_options import SamplingOptions
from tests.executor.engine.model.test_models import make_engine
from tests.executor.engine.routes.cuda import fake_cuda
from tests.executor.engine.routes.cuda.fake_cuda import FREE_BYTES, STEP_BYTES

VOCAB, LAYERS = 128256, 3
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
EVERYTHING = Sampling(temperature=0.7, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, bad_token_ids=(7,))


@pytest.fixture
def gpu(monkeypatch):
    with fake_cuda.fake_gpu(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def load(gpu, tmp_path, caplog):
    def load(family="llama", **options):
        settings = {"vocab_size": VOCAB, "num_hidden_layers": LAYERS, "max_position_embeddings": 32768}
        AutoConfig.for_model(family, **SIZES, **settings).save_pretrained(tmp_path)
        return make_engine(str(tmp_path), "cuda", "bfloat16", **{"max_batch_size": 20} | options)

    yield load
    assert not caplog.get_records("call")  # Nothing fell back.


def region(rows, dtype="float32"):
    row_bytes = VOCAB * getattr(torch, dtype).itemsize
    return LogitsRows(memoryview(mmap.mmap(-1, rows * row_bytes)), row_bytes, dtype)


def step(engine, gpu):
    gpu.reset()
    return engine.step()


def launches_of_a_decode(engine, gpu, requests):
    for request in requests:
        engine.add(request)
    for _ in range(4):
        output = step(engine, gpu)
    assert len(output.tokens) == len(requests) and gpu.waits == ["an event"]
    for request in requests:
        engine.abort(request.id)
    engine.step()
    return gpu.launches.copy()


def test_the_fake_gpu_notices_each_way_to_wait(gpu):
    on_device = torch.zeros(2, device="cuda")
    ways = [on_device.cpu, on_device.tolist, torch.ones(2).cuda, lambda: torch.tensor([1, 2], device="cuda")]
    for way in [*ways, lambda: bool(on_device[0]), lambda: on_device[torch.arange(2)]]:
        gpu.reset()
        way()
        assert len(gpu.waits) == 1


def test_a_decode_is_one_graph_and_one_wait_whatever_the_batch(load, gpu):
    engine = load()
    assert (engine.info.kernels, engine.info.fused, engine.info.cuda_graphs) == ("triton", True, True)
    one, many = (
        launches_of_a_decode(engine, gpu, [SequenceRequest(n, [5] * 40, 9) for n in range(k)]) for k in (1, 19)
    )
    assert one == many and one["graph"] == one["_copy"] == 1 and one.total() <= 16


def test_sampling_logits_and_logprobs_add_no_wait_and_no_launch_for_each_request(load, gpu):
    def request(number):
        logits = region(9, ("float32", "bfloat16")[number % 2])
        return SequenceRequest(number, [5] * 40, 9, sampling=EVERYTHING, logprobs=5, generation_logits=logits)

    engine = load()
    few, many = (launches_of_a_decode(engine, gpu, list(map(request, range(count)))) for count in (2, 19))
    assert few == many and few["_copy"] == 1 and few.total() <= 100


def test_nor_do_masks_biases_and_processed_logprobs(load, gpu):
    def request(number):
        return SequenceRequest(number, [5], 9, sampling=sampling, logprobs=5, steering=OutputSteering(rules, [5]))

    sampling = Sampling(temperature=0.7, logprobs_mode="processed")
    rules = make_rules(SamplingOptions(allowed_token_ids=[7, 8], logit_bias={7: 1}), None, None, VOCAB)
    engine = load()
    few, many = (launches_of_a_decode(engine, gpu, list(map(request, range(count)))) for count in (2, 19))
    assert few == many and few["embedding"] == 1


def test_without_graphs_a_layer_is_ten_launches(load, gpu):
    engine = load(enforce_eager=True)
    assert launches_of_a_decode(engine, gpu, [SequenceRequest(0, [5], 9)]).total() <= 10 * LAYERS + 17
    assert not engine.info.cuda_graphs


def test_a_step_is_queued_before_the_host_waits_for_the_one_before(load, gpu, monkeypatch):
    engine, queued = load(), []
    engine.add(SequenceRequest(0, [5], 9))
    assert not step(engine, gpu).tokens and not gpu.waits
    monkeypatch.setattr(gpu, "wait", lambda reason: queued.append(gpu.launches["graph"]))
    assert step(engine, gpu).tokens and queued == [1]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_no_request_waits_for_a_kernel_to_compile(load, gpu, family):
    engine, pick = load(family, max_num_tokens=300), random.Random(0)
    compiled, finished = set(gpu.variants), 0
    for number, length in enumerate([1, 2, 15, 16, 17, 33, 64, 299, 700] * 3):
        engine.add(
            SequenceRequest(number, [number] * length, pick.randint(1, 5), prompt_logprobs=pick.choice([None, 3]))
        )
    while finished < 27:
        finished += len(step(engine, gpu).finished)
        assert gpu.waits in ([], ["an event"])
    assert gpu.variants == compiled


def test_scoring_advances_by_thousands_of_tokens_a_step(load, gpu):
    engine = load()
    engine.add(SequenceRequest(0, [5] * 8000, 1, prompt_logprobs=1))
    engine.step()
    assert engine.step().stats.context_tokens > 3000


def test_the_cache_leaves_room_for_the_largest_step(load):
    cache = load(kv_cache_config={"free_gpu_memory_fraction": 1.0})._runner.cache
    token_bytes = cache.export_size(1)
    size = cache.num_blocks * cache.tokens_per_block * token_bytes
    assert FREE_BYTES - STEP_BYTES - (1 << 30) < size <= FREE_BYTES - STEP_BYTES
    with pytest.raises(LoadError, match=r"too little memory: a KV cache .* a step 3\.5 GiB"):
        load(kv_cache_config={"max_tokens": (FREE_BYTES - (1 << 30)) // token_bytes})


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantization_is_refused_by_name(load, kind):
    with pytest.raises(LoadError, match=f"quantization='{kind}' runs only on a CPU"):
        load(quantization=kind)


def test_a_rank_takes_the_one_gpu_that_it_is_shown_unless_another_rank_has_it(gpu, monkeypatch):
    device = sizing.pick_device("cuda", 3)
    assert device == torch.device("cuda", 0)
    sizing.check_distinct_gpus(device, lambda own: [own, own + 1])
    with pytest.raises(LoadError, match="tensor_parallel_size=3 needs a GPU for each rank, but they find only 2"):
        sizing.check_distinct_gpus(device, lambda own: [own, own + 1, own])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert sizing.pick_device("cuda:2", 1).index == 3
    with pytest.raises(LoadError, match="needs cuda:4, but torch finds 4"):
        sizing.pick_device("cuda:2", 2)

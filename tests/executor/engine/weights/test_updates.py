"""Weight updates and sleep on the torch engine, in this process. An updated engine must equal a restarted one."""

import random
import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tailrace_executor.engine import BeamOptions, SequenceRequest, SleepPart, WeightTensor
from tailrace_executor.engine.model.matrices.rounding import quantize
from tailrace_executor.engine.routes.kernels.library import load, usable_builds
from tailrace_executor.engine.routes.kernels.linear import Packer
from tailrace_executor.engine.routes.kernels.rewriting import PackedRows
from tailrace_executor.engine.weights import slots
from tailrace_rpc.errors import RequestError
from tests.executor.engine.model.test_models import COUNT, make_engine, run, some_prompts
from tests.executor.engine.routes.test_bit_exact import finish, region
from tests.tiny_models import PRECISIONS, VOCAB, assert_close, load_reference, reference_answer, save_tiny_model
from tests.tiny_vision_models import image_prompt, load_vision_reference, save_tiny_vision_model

PROMPTS = some_prompts([40, 9])
OPTIONS = {"float32": {}} | PRECISIONS
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}


def as_update(tensors):
    return [
        WeightTensor(name, str(each.dtype)[6:], each.shape, each.flatten().view(torch.uint8).numpy().data)
        for name, each in tensors.items()
    ]


def update(engine, source, version=1):
    checked = engine.check_weights(source if isinstance(source, str) else as_update(source))
    engine.set_paused(True)
    engine.update_weights(checked, version)
    engine.set_paused(False)


def train(folder, saved, only="", load=load_reference):
    """Stores the model in bfloat16, as most are. Returns new float32 weights, which are also `saved`."""
    model = load(folder).requires_grad_(False)
    model.bfloat16().save_pretrained(folder)
    model.float()
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.config.dtype = torch.bfloat16
    model.save_pretrained(saved)
    shutil.copy(f"{folder}/config.json", saved)
    return {name: each for name, each in model.state_dict().items() if only in name}


def logits_of(engine, prompts=PROMPTS, **options):
    return torch.cat([generation for _, _, generation in run(engine, prompts, **options)[0]])


CASES = [("llama", precision, kernels) for precision in OPTIONS for kernels in ("auto", "torch")]
CASES += [("qwen2", "float32", "triton"), ("qwen2", "int4", "portable"), ("mixtral", "float32", "torch")]
CASES += [
    (family, precision, "auto")
    for family in ("qwen3", "gpt2", "gemma3_text", "mixtral", "gpt_oss", "qwen3_next")
    for precision in ("float32", "int8")
]


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("family", "precision", "kernels"), CASES)
def test_an_updated_engine_equals_one_that_loaded_the_new_weights(family, precision, kernels, tmp_path):
    changes = EXPERTS if family == "mixtral" else {"tie_word_embeddings": True} if family == "qwen3" else {}
    old, new = save_tiny_model(family, tmp_path / "old", **changes), str(tmp_path / "new")
    weights, options = train(old, new), {"kernels": kernels, **OPTIONS[precision]}
    engine, expected = make_engine(old, **options), logits_of(make_engine(new, **options))
    before = logits_of(engine)
    assert (before - expected).abs().max() > 0.1
    update(engine, weights)
    assert torch.equal(logits_of(engine), expected)
    update(engine, old)  # A folder has the checkpoint's names, and here bfloat16.
    assert torch.equal(logits_of(engine), before)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("only", ["1.self_attn.k_proj", "up_proj", "embed_tokens"])
def test_some_parameters_change_and_those_merged_with_them_do_not(only, precision, tmp_path):
    odd = {"attention_bias": True, "head_dim": 6, "intermediate_size": 43, "tie_word_embeddings": True}
    old, new = save_tiny_model("llama", tmp_path / "old", **odd), str(tmp_path / "new")
    weights, engine = train(old, new, only), make_engine(old, **OPTIONS[precision])
    update(engine, weights)
    assert torch.equal(logits_of(engine), logits_of(make_engine(new, **OPTIONS[precision])))


@pytest.mark.parametrize("build", usable_builds())
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16, "int8", "int4"])
def test_rows_are_rewritten_in_every_format(build, stored):
    def convert(matrix):
        return quantize(matrix, stored) if isinstance(stored, str) else matrix.to(stored)

    torch.manual_seed(0)
    old, rows, x = torch.randn(74, 67), torch.randn(41, 67), torch.randn(3, 67)
    new = torch.cat([old[:5], rows, old[46:]])
    for gated in (False, True):
        for dtype in (torch.float32, torch.bfloat16):
            packer = Packer(load(build), dtype)
            linear = packer.pack(convert(old), gated=gated)
            is_quantized = isinstance(stored, str)
            PackedRows(linear, 5, 46).write(convert(rows) if is_quantized else rows, dtype if is_quantized else stored)
            assert torch.equal(linear(x), packer.pack(convert(new), gated=gated)(x))
            if not is_quantized:
                linear = packer.pack(convert(old), gated=gated)
                PackedRows(linear, 5, 46).write(convert(rows), stored)
                assert torch.equal(linear(x), packer.pack(convert(new), gated=gated)(x))
                PackedRows(linear, 5, 46).write(rows, torch.float32)
                widened = torch.cat([old[:5].to(stored), rows, old[46:].to(stored)])
                assert torch.equal(linear(x), packer.pack(widened, gated=gated)(x))


def test_an_update_into_int8_leaves_the_rounding_to_the_kernel(tmp_path, monkeypatch):
    old = save_tiny_model("llama", tmp_path / "old", tie_word_embeddings=True)
    weights, engine = train(old, str(tmp_path / "new")), make_engine(old, quantization="int8")
    monkeypatch.setattr(slots, "quantize", lambda *_: pytest.fail("torch rounded a weight"))
    update(engine, weights)


def test_a_vision_tower_is_updated_and_its_features_are_forgotten(tmp_path):
    old, new = save_tiny_vision_model("llava", tmp_path / "old"), str(tmp_path / "new")
    weights, engine = train(old, new, load=load_vision_reference), make_engine(old)
    prompt, images = image_prompt("llava", [5, 6], 1, [7])
    logits_of(engine, [prompt], images=[images])
    update(engine, weights)
    expected = logits_of(make_engine(new), [prompt], images=[images])
    assert torch.equal(logits_of(engine, [prompt], images=[images]), expected)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    old = save_tiny_model("llama", tmp_path_factory.mktemp("old"), tie_word_embeddings=True)
    new = str(tmp_path_factory.mktemp("new"))
    return old, new, train(old, new)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.layers.0.mlp.up_prj.weight": torch.ones(48, 32)}, "no parameter.*did you mean.*up_proj"),
        ({"policy.model.norm.weight": torch.ones(32)}, "no parameter 'policy.model"),
        ({"base_model.model.model.norm.weight": torch.ones(32)}, "a name of peft's, so merge the adapter"),
        ({"model.norm.weight": torch.ones(33)}, r"shape \[33\], and must have \[32\]"),
        ({"model.norm.weight": torch.ones(32).long()}, "is int64"),
        ({"model.norm.weight": torch.tensor([1.0] * 31 + [-torch.inf])}, "norm.weight has a value that is not finite"),
        ({"model.norm.weight": torch.tensor([torch.nan] + [-1.0] * 31).bfloat16()}, "not finite"),
        ({"model.layers.1.mlp.up_proj.weight": torch.full((48, 32), -1e5)}, "100000, too large"),
        ({"lm_head.weight": torch.ones(160, 32)}, "two different values for model.embed_tokens.weight"),
    ],
)
def test_an_update_with_any_fault_changes_nothing(trained, change, cause):
    old, _, weights = trained
    engine = make_engine(old, dtype="float16")
    before, fingerprint = logits_of(engine), engine.info.fingerprint
    with pytest.raises(RequestError, match=cause):
        update(engine, weights | change)
    engine.reset_prefix_cache()
    assert torch.equal(logits_of(engine), before) and engine.info.fingerprint == fingerprint


def test_a_folder_that_cannot_be_read_is_named(trained, tmp_path):
    engine = make_engine(trained[0])
    with pytest.raises(RequestError, match=r"not a folder with \.safetensors"):
        engine.check_weights(str(tmp_path))
    save_file({"model.norm.weight": torch.ones(32)}, path := tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(RequestError, match=r"cannot read .*a\.safetensors"):
        engine.check_weights(str(tmp_path))


def test_a_folder_must_hold_one_whole_checkpoint(trained, tmp_path):
    old, new, _ = trained
    engine, model = make_engine(old), load_reference(new)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    save_file({"lm_head.lora_A.weight": torch.ones(2, 32)}, tmp_path / "adapter_model.safetensors")
    update(engine, str(tmp_path))
    assert torch.equal(logits_of(engine), logits_of(make_engine(new)))
    *_, last = shards = sorted(tmp_path.glob("model-*"))
    last.unlink()
    with pytest.raises(RequestError, match=f"lacks shard {len(shards)} of {len(shards)}"):
        engine.check_weights(str(tmp_path))
    shutil.copy(f"{old}/model.safetensors", tmp_path)
    with pytest.raises(RequestError, match=r"two checkpoints, model\.safetensors and model-00001-of"):
        engine.check_weights(str(tmp_path))
    with pytest.raises(RequestError, match="pass the folder that holds it"):
        engine.check_weights(f"{old}/model.safetensors")
    model.save_pretrained(tmp_path)  # It leaves the shards' index behind.
    assert engine.check_weights(str(tmp_path))


def test_names_may_be_those_of_a_wrapped_model(trained):
    old, new, _ = trained
    engine, model = make_engine(old), load_reference(new)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    wrapped = torch.nn.ModuleDict({"module": torch.compile(model, backend="eager")})
    update(engine, {name: each.detach() for name, each in wrapped.named_parameters()})
    assert torch.equal(logits_of(engine), logits_of(make_engine(new)))


def test_a_prompt_that_an_update_interrupts_is_scored_with_the_new_weights_alone(trained):
    old, new, weights = trained

    def scores(engine, interrupt):
        logits, hidden = torch.zeros(40, VOCAB), torch.zeros(40, 32)
        regions = {"context_logits": region(logits), "context_hidden_states": region(hidden)}
        for index in range(3):
            options = {"group": 0, "index": index, "prompt_logprobs": 1} | ({} if index else regions)
            engine.add(SequenceRequest(index, PROMPTS[0], 1, **options))
        if interrupt:
            assert not any(engine.step().prompt_logprobs for _ in range(2)) and logits.any()
            update(engine, weights)
        return finish(engine, 3)[1], logits.tolist(), hidden.tolist()

    options = {"max_num_tokens": 8, "deterministic": True}
    assert scores(make_engine(old, **options), True) == scores(make_engine(new, **options), False)


def test_the_fingerprint_follows_the_weights_and_not_how_they_came(trained):
    old, _, weights = trained
    whole, in_parts = make_engine(old), make_engine(old)
    seen = {whole.info.fingerprint}
    update(whole, weights)
    for name in reversed(weights):
        seen.add(in_parts.info.fingerprint)
        update(in_parts, {name: weights[name]})
    assert whole.info.fingerprint == in_parts.info.fingerprint and len(seen) == len(weights)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_running_sequence_goes_on_with_no_block_of_the_old_weights(trained, drafts):
    old, new, weights = trained
    speculation = {"decoding_type": "DraftTarget", "speculative_model": old, "draft_len_schedule": {8: 2}}
    engine = make_engine(old, **{"speculative_config": speculation} if drafts else {})
    engine.add(SequenceRequest(0, PROMPTS[0], COUNT))
    early = [token for _ in range(3) for token in engine.step().tokens]
    engine.set_paused(True)
    assert engine.step().blocked and engine.is_settled
    update(engine, weights, 7)
    steps = [engine.step() for _ in range(COUNT)]
    assert steps[0].kv_events[0].HasField("created") and {step.weight_version for step in steps} == {7}
    expected = reference_answer(load_reference(new), PROMPTS[0] + early, COUNT - len(early))[0]
    assert [token for step in steps for token in step.tokens] == expected


def settle(engine):
    engine.set_paused(True)
    steps = []
    while not engine.is_settled:
        steps.append(engine.step())
    return steps


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("family", "kernels"), [("mistral", "auto"), ("qwen3_next", "auto"), ("llama", "triton")])
def test_each_token_is_that_of_its_version_whenever_updates_and_sleeps_come(family, kernels, tmp_path):
    """They come within prompts, while outputs wait with their prompt's logits, and while a step is in flight."""
    folders = [save_tiny_model(family, tmp_path / "old"), str(tmp_path / "new")]
    train(*folders)
    references, pick = [load_reference(folder) for folder in folders], random.Random(family)
    engine = make_engine(folders[0], kernels=kernels, max_batch_size=3, max_num_tokens=24)
    tokens = {number: list(PROMPTS[number // 4]) for number in range(6)}
    for number, prompt in tokens.items():
        engine.add(SequenceRequest(number, list(prompt), 4, group=number // 4, index=number % 4))
    for index in range(2):
        engine.add(SequenceRequest(8 + index, [5, 6], 4, group=8, index=index, beam_search=BeamOptions(width=2)))
    version, finished = 0, set()
    while len(finished) < 8:
        steps = [engine.step() for _ in range(pick.randrange(1, 6))] + settle(engine)
        for step in steps:
            assert not step.failed and step.weight_version == version
            finished |= step.finished.keys()
            for number, token in zip(step.ids, step.tokens, strict=True):
                if number in tokens:
                    assert [token] == reference_answer(references[version % 2], tokens[number], 1)[0]
                    tokens[number].append(token)
        engine.sleep(set(pick.sample(list(SleepPart), pick.randrange(3))))
        engine.update_weights(engine.check_weights(folders[(version := version + 1) % 2]), version)
        engine.wake_up(set(SleepPart))
        engine.set_paused(False)
    assert version > 3 and engine.step().stats.used_blocks == 0


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"kernels": "torch"}])
def test_sleep_gives_memory_back_and_waking_restores_the_updated_weights(options, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "head_dim": 2048, "num_key_value_heads": 4}
    engine = make_engine(save_tiny_model("llama", tmp_path, initializer_range=0.02, **sizes), **options)
    update(engine, {"model.layers.0.mlp.down_proj.weight": 0.02 * torch.randn(512, 8192)})
    prompts = [[5] * 200, [6] * 200]  # Their keys and values take 28 MB or more, and the weights 58 MB or more.
    expected, resident = logits_of(engine, prompts), [psutil.Process().memory_info().rss]
    engine.add(SequenceRequest(9, prompts[0], 3))
    tokens = engine.step().tokens
    engine.set_paused(True)
    for part in SleepPart:
        engine.sleep({part})
        resident.append(psutil.Process().memory_info().rss)
    assert resident[0] - resident[1] > 25e6 and resident[1] - resident[2] > 55e6 and engine.step().blocked
    engine.wake_up(set(SleepPart))
    engine.set_paused(False)
    assert tokens + engine.step().tokens + engine.step().tokens == expected[:3].argmax(1).tolist()
    assert_close(logits_of(engine, prompts), expected)


def test_weights_that_cannot_be_set_aside_stay_awake(trained, monkeypatch, tmp_path):
    engine = make_engine(trained[0])
    before = logits_of(engine)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    engine.set_paused(True)
    with pytest.raises(RequestError, match="cannot set the weights aside"):
        engine.sleep(set(SleepPart))
    engine.set_paused(False)
    assert torch.equal(logits_of(engine), before)

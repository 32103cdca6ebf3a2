"""Adapters in the engine, on each route, against `peft`; and the reading of their files."""

import json
import random
import shutil
import threading
from concurrent import futures

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tailrace_executor.engine import AdapterSource, EngineContext, LogitsRows, SequenceRequest
from tailrace_executor.engine.lora.adapter_files import BaseModel, read_adapter
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tailrace_executor.engine.torch_engine import TorchEngine
from tailrace_executor.worker.config import resolve_config
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tests.adapters import load_adapted, save_adapter
from tests.tiny_models import (
    PRECISIONS,
    VOCAB,
    assert_close,
    assert_near,
    load_rounded,
    reference_answer,
    save_tiny_model,
)

COUNT = 6


def run(model, prompts, paths, on_step=lambda engine, step: None, **options):
    """Each prompt's tokens and generation logits."""
    woken = threading.Event()
    config = resolve_config(WorkerConfig(model=model, device="cpu", **options))
    engine = TorchEngine(config, EngineContext(wake=woken.set))
    tokens, logits = [[] for _ in prompts], torch.zeros(len(prompts), COUNT, VOCAB)
    for number, (prompt, path) in enumerate(zip(prompts, paths, strict=True)):
        rows = LogitsRows(logits[number].numpy().data.cast("B"), 4 * VOCAB)
        engine.add(
            SequenceRequest(number, prompt, COUNT, generation_logits=rows, adapter=path and AdapterSource("a", path))
        )
    while any(len(each) < COUNT for each in tokens):
        woken.clear()
        step = engine.step()
        assert not step.failed and (not step.blocked or woken.wait(20))
        # A load takes one step however busy the machine is, so that the same sequences meet in a batch.
        assert not futures.wait([entry.loading for entry in engine._adapters._entries.values()], 20).not_done
        on_step(engine, step)
        for number, token in zip(step.ids, step.tokens, strict=True):
            tokens[number].append(token)
    return tokens, logits


def check(model, prompts, paths, answers):
    references = {path: load_adapted(model, path) for path in set(paths)}
    for prompt, path, tokens, logits in zip(prompts, paths, *answers, strict=True):
        expected, _, generation = reference_answer(references[path], prompt, COUNT)
        assert tokens == expected
        assert_close(logits, generation)


ROUTES = [("llama", build) for build in ("torch", *usable_builds())]


@pytest.mark.parametrize("family, kernels", [*ROUTES, *((each, "auto") for each in ("qwen3", "gpt2", "opt", "phi3"))])
def test_adapters_and_none_share_a_batch_and_agree_with_peft(tmp_path, family, kernels):
    model = save_tiny_model(family, tmp_path / "model", intermediate_size=52)
    some = {"gpt2": ["c_fc"], "phi3": ["qkv_proj"], "opt": ["v_proj", "fc2"]}.get(family, ["v_proj", "up_proj"])
    patterns = {"rank_pattern": {some[0]: 37}, "alpha_pattern": {some[0]: 3}}
    paths = [
        None,
        save_adapter(model, tmp_path / "a"),
        save_adapter(model, tmp_path / "b", 1, r=1, target_modules=some, layers_to_transform=[1]),
        save_adapter(model, tmp_path / "c", 2, r=9, use_rslora=True, **patterns),
    ] * 2
    prompts = [random.Random(n).choices(range(3, VOCAB), k=n) for n in (61, 5) for _ in range(4)]
    sizes = []
    answers = run(model, prompts, paths, lambda _, step: sizes.append(len(step.ids)), kernels=kernels)
    check(model, prompts, paths, answers)
    assert max(sizes) > 2 and all((answers[1][0, 0] - each[0]).abs().max() > 0.01 for each in answers[1][1:4])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_applies_at_every_precision(tmp_path, family, precision):
    model, prompt = save_tiny_model(family, tmp_path / "model"), list(range(3, 40))
    path = save_adapter(model, tmp_path / "a")
    tokens, logits = run(model, [prompt] * 2, [None, path], **PRECISIONS[precision])
    references = load_rounded(model, precision), PeftModel.from_pretrained(load_rounded(model, precision), path)
    for reference, output, ours in zip(references, tokens, logits, strict=True):
        assert_near(ours, reference(torch.tensor([prompt + output[:-1]])).logits[0, -COUNT:])


def test_more_adapters_than_may_be_loaded_under_preemption(tiny_llama, tmp_path):
    paths = [save_adapter(tiny_llama, tmp_path / str(seed), seed) for seed in range(5)] * 3
    prompts, seen = [random.Random(n % 2).choices(range(3, VOCAB), k=14) for n in range(15)], []

    def watch(engine, step):
        running = {each.table.adapter for each in engine._scheduler.running.values()}
        seen.append((len(running), len(engine._adapters._entries), step.stats.preempted))

    limits = {"lora_config": {"max_loras": 2, "max_cpu_loras": 3}}
    cache = {"kv_cache_config": {"max_tokens": 36, "tokens_per_block": 4}}
    check(tiny_llama, prompts, paths, run(tiny_llama, prompts, paths, watch, **limits, **cache))
    assert [max(column) for column in zip(*seen, strict=True)] == [2, 3, 1]


def test_a_slow_load_holds_up_no_other_request_and_a_failed_one_is_tried_again(tiny_llama, good, monkeypatch):
    gate, woken = threading.Event(), threading.Event()

    def slow(path, base):
        gate.wait(20)
        raise OSError("the hub is down")

    monkeypatch.setattr("tailrace_executor.engine.lora.adapters.read_adapter", slow)
    engine = TorchEngine(
        resolve_config(WorkerConfig(model=tiny_llama, max_batch_size=2)), EngineContext(wake=woken.set)
    )
    for number in range(5):
        engine.add(SequenceRequest(number, [5], 1, adapter=AdapterSource("a", good) if number < 4 else None))
    assert list(engine.step().finished) == [4] and engine.step().blocked
    for number in range(4):
        engine.abort(number)
    gate.set()
    assert woken.wait(20)
    woken.clear()
    monkeypatch.undo()
    engine.add(SequenceRequest(5, [5], 1, adapter=AdapterSource("a", good)))
    assert engine.step().finished or (woken.wait(20) and engine.step().finished)


@pytest.fixture(scope="module")
def good(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def base(tiny_llama):
    return BaseModel("org/base", Checkpoint(WorkerConfig(model=tiny_llama)).adaptable_linears(), 8)


def set_option(**changes):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


def edit_tensors(edit):
    def change(folder):
        tensors = {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
        edit(tensors, min(tensors))
        save_file(tensors, folder / "adapter_model.safetensors")

    return change


@pytest.mark.parametrize(
    "damage, cause",
    [
        (set_option(use_dora=True), "option use_dora=true is not supported"),
        (set_option(bias="all"), "option bias"),
        (set_option(init_lora_weights="pissa"), "option init_lora_weights"),
        (set_option(some_later_option={"a": 1}), "option some_later_option"),
        (set_option(peft_type="IA3"), "only LORA"),
        (set_option(r=16), r"rank is 16; .* max_lora_rank \(8\)"),
        (set_option(target_modules=["q_proj"]), "which its options do not target"),
        (set_option(target_modules=["q_proj", "v_proj"], layers_to_transform=0), "do not target"),
        (set_option(base_model_name_or_path="gpt2"), "made for the base model 'gpt2'"),
        (set_option(r=2), "has factors of"),
        (set_option(lora_alpha="8"), "lora_alpha must be a number"),
        (set_option(rank_pattern={"(": 1}), "rank_pattern must map"),
        (set_option(base_model_name_or_path="org/other"), "made for the base model 'org/other'"),
        (edit_tensors(lambda tensors, name: tensors.pop(name)), "has only lora_B"),
        (edit_tensors(lambda tensors, name: tensors.clear()), "no tensors"),
        (edit_tensors(lambda tensors, name: tensors[name].fill_(torch.nan)), "not all finite"),
        (
            edit_tensors(lambda tensors, name: tensors.update({"lm_head.weight": torch.ones(1)})),
            "tensor lm_head.weight",
        ),
        (edit_tensors(lambda tensors, name: tensors.update({f"{name}_scale": torch.ones(1)})), "tensor .*weight_scale"),
        (edit_tensors(lambda tensors, name: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)})), "float8"),
        (
            edit_tensors(
                lambda tensors, name: tensors.update({name.removeprefix("base_model.model."): -tensors[name]})
            ),
            "two tensors for lora_A",
        ),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "not JSON"),
        (lambda folder: (folder / "adapter_config.json").write_text("[]"), "JSON object"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"version https"), "is broken"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "is a pickle"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_bad_adapter_is_refused_with_its_cause(good, base, tmp_path, damage, cause):
    damage(folder := shutil.copytree(good, tmp_path / "copy"))
    with pytest.raises(ValueError, match=cause):
        read_adapter(str(folder), base)


@pytest.mark.parametrize("changes", [{"hidden_size": 64}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}])
def test_an_adapter_for_a_model_of_another_shape(base, tmp_path, changes):
    model = save_tiny_model("llama", tmp_path / "other", **changes)
    other = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(ValueError, match="is it for another base model"):
        read_adapter(other, base)


def test_an_adapter_from_the_hub_and_a_config_saved_on_windows(good, base, tmp_path, monkeypatch):
    folder = shutil.copytree(good, tmp_path / "copy")
    set_option(base_model_name_or_path="mirror/Base")(folder)
    (config := folder / "adapter_config.json").write_bytes(config.read_text().encode("utf-16"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: {"org/adapter": folder}[name] / file)
    assert read_adapter("org/adapter", base)[1].keys() == base.linears.keys()
    with pytest.raises(ValueError, match="the Hugging Face Hub did not supply"):
        read_adapter("org/missing", base)

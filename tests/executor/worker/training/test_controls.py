"""Weight updates, pauses and sleep, on a real worker with a tiny model. Most tests share one worker."""

import contextlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from grpc import StatusCode

from tailrace import LLM, DisaggregatedParams, EngineDeadError, RequestError, SamplingParams
from tailrace_executor.transfer.sender import Sender
from tailrace_rpc.auth.keys import default_key_file, load_key, write_key
from tailrace_rpc.control import methods
from tailrace_rpc.v1 import control_pb2 as pb
from tailrace_tools.cli import main
from tests.helpers import CacheCopy, script, second_half, wait_until
from tests.serving import need_tool
from tests.tiny_models import assert_close, load_reference, save_tiny_model
from tests.tools.http_api.servers import error_of, serving_http, token

pytestmark = pytest.mark.warm_start

PROMPT = list(range(5, 26))
SHORT = SamplingParams(max_tokens=4, ignore_eos=True)
LONG = SamplingParams(max_tokens=600, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=30_000, ignore_eos=True)
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder that workers load, its model, and the same model with other weights."""
    folder = save_tiny_model(
        "llama", tmp_path_factory.mktemp("old"), tie_word_embeddings=True, max_position_embeddings=32768
    )
    old, new, new_folder = load_reference(folder), load_reference(folder), tmp_path_factory.mktemp("new")
    with torch.no_grad():
        for parameter in new.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    new.save_pretrained(new_folder)
    return SimpleNamespace(folder=folder, old=old, new=new, new_folder=new_folder)


@pytest.fixture(scope="module")
def api(models, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text("deterministic: true\nstall_timeout: 3\ntokens_per_block: 4\nkv_cache_max_tokens: 400000")
    with serving_http("--model", models.folder, "--skip-tokenizer-init", "--config", config) as api:
        yield api


@pytest.fixture
def server(api):
    return api.server


@pytest.fixture
def llm(server, models):
    with LLM.connect(server.address) as llm:
        llm.wakeup()
        llm.resume_generation()
        llm.update_weights(models.folder, mode="abort", weight_version=0)
        yield llm


@pytest.fixture
def remote(server):
    with LLM.connect(server.address, transport="grpc") as llm:
        yield llm


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@torch.no_grad()
def assert_serves(llm, model):
    """The first request may reuse cached blocks, and the second gives every position's logits."""
    for options in ({"return_generation_logits": True}, {"return_context_logits": True}):
        result = llm.generate(PROMPT, SamplingParams(max_tokens=1, **options))
        ours = result.outputs[0].generation_logits if "return_generation_logits" in options else result.context_logits
        assert_close(ours, model(torch.tensor([PROMPT])).logits[0, -len(ours) :])


@torch.no_grad()
def is_greedy_for(model, result):
    """For each token of the output, whether the model would have chosen it."""
    tokens = result.outputs[0].token_ids
    logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :]
    return (logits[range(len(tokens)), tokens] > logits.max(-1).values - 1e-3).tolist()


def running(llm, params):
    result = llm.generate_async(PROMPT, params, streaming=True)
    next(iter(result))
    return result


def staged_bytes(pid):
    sizes = {}
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "tailrace-staging" in os.readlink(entry):
                sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sum(sizes.values())


def until_requests_are_held(llm):
    """Returns a request that waits for the call in progress."""

    def held():
        result = llm.generate_async(PROMPT, SHORT)
        with contextlib.suppress(TimeoutError):
            result.result(0.3)
        return None if result.finished else [result]

    return wait_until(held)[0]


def transposed_in_memory(model):
    return {name: each.t().contiguous().t() for name, each in model.state_dict().items()}


def through_one_buffer(model):
    buffer = torch.empty(10_000)
    for name, parameter in model.named_parameters():
        yield name, buffer[: parameter.numel()].view_as(parameter).copy_(parameter.detach())


FORMS = {
    "parameters": lambda models: models.new.named_parameters(),
    "state_dict": lambda models: models.new.state_dict(),
    "strided": lambda models: transposed_in_memory(models.new),
    "numpy": lambda models: [
        (name, each.numpy().astype(">f8")) for name, each in transposed_in_memory(models.new).items()
    ],
    "one_buffer": lambda models: through_one_buffer(models.new),
    "folder": lambda models: models.new_folder,
}


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_every_form_of_weights_replaces_the_old_ones(transport, llm, server, models):
    with LLM.connect(server.address, transport=transport) as trainer:
        for form in FORMS.values():
            assert trainer.update_weights(models.old.state_dict(), weight_version=np.int64(6)) == 6
            assert_serves(llm, models.old)
            assert trainer.update_weights(form(models)) == trainer.info.weight_version == 7
            assert_serves(llm, models.new)
    wait_until(lambda: llm.info.weight_version == 7)


def test_an_update_of_one_parameter_leaves_the_others(llm, models):
    mixed = load_reference(models.folder)
    mixed.model.norm.weight.data = models.new.model.norm.weight.data.bfloat16().float()
    assert llm.update_weights({NORM: mixed.model.norm.weight.bfloat16()}) == 1
    assert_serves(llm, mixed)


def test_a_bad_update_changes_nothing_and_aborts_nothing(llm, models, tmp_path):
    good, request = models.new.state_dict(), running(llm, ENDLESS)
    for weights, kind, cause in [
        (good | {"model.nrom.weight": good[NORM]}, RequestError, f"did you mean '{NORM}'"),
        (good | {NORM: torch.ones(3)}, RequestError, r"has the shape \[3\]"),
        (good | {NORM: good[NORM] * torch.inf}, RequestError, "not finite"),
        ({}, RequestError, "no weights"),
        (tmp_path, RequestError, "not a folder with .safetensors files"),
        (good | {NORM: [1.0]}, TypeError, "must be a torch tensor or a numpy array"),
        (good | {NORM: torch.ones(32, dtype=torch.long)}, TypeError, "is torch.int64"),
        (good | {NORM: torch.ones(32, device="meta")}, TypeError, "meta"),
        (good | {NORM: torch.ones(0)}, ValueError, "is empty"),
        (models.new, TypeError, "pass model.named_parameters"),
        (models.new.parameters(), TypeError, r"\(name, tensor\) pair"),
    ]:
        with pytest.raises(kind, match=cause):
            llm.update_weights(weights, mode="abort")
    with pytest.raises(ValueError, match="mode must be"):
        llm.update_weights(good, mode="later")
    with pytest.raises(ValueError, match="weight_version must be"):
        llm.update_weights(good, weight_version=-1)
    assert llm.info.weight_version == 0 and not request.finished
    assert_serves(llm, models.old)


def test_the_worker_checks_what_a_stub_client_says_it_has_staged(llm):
    proxy = llm._proxy
    for attachment, place in ((proxy.attachment_id, 1 << 60), (proxy.attachment_id, 4), ("", 0)):
        stream = proxy.channel.stream(methods.STAGE_WEIGHTS, pb.StageWeightsRequest(attachment_id=attachment))
        tensor = pb.StagedTensor(name=NORM, dtype="float32", shape=[32], size=128, place=place)
        request = pb.UpdateWeightsRequest(staged={"staging_id": next(stream).staging_id, "tensors": [tensor]})
        for cause in ("has no 128 bytes", "used already"):
            with pytest.raises(RequestError, match=cause):
                proxy.call(methods.UPDATE_WEIGHTS, request)
        stream.cancel()
    with pytest.raises(RequestError, match="needs a folder or staged tensors"):
        proxy.call(methods.UPDATE_WEIGHTS, pb.UpdateWeightsRequest())


def test_wait_finishes_earlier_requests_on_the_old_weights(llm, models):
    earlier = [llm.generate_async(PROMPT, params) for params in [LONG] + [SHORT] * 300]  # More than one batch.
    llm.update_weights(models.new_folder)
    assert all(is_greedy_for(models.old, earlier[0].result())) and all(is_greedy_for(models.old, earlier[-1].result()))
    assert_serves(llm, models.new)


def test_wait_holds_later_requests_until_the_update_is_done(llm, models, threads):
    earlier = running(llm, ENDLESS)
    update = threads.submit(llm.update_weights, models.new.state_dict())
    later = until_requests_are_held(llm)
    assert not update.done()
    earlier.abort()
    assert update.result() == 1 and is_greedy_for(models.new, later.result()) == [True] * 4


def test_a_pause_that_aborts_does_not_queue_behind_an_update_that_waits(llm, models, threads):
    earlier = running(llm, ENDLESS)
    update = threads.submit(llm.update_weights, models.new_folder)
    until_requests_are_held(llm)
    llm.pause_generation()
    assert update.result() == 1 and earlier.result().outputs[0].finish_reason == "cancelled"


def test_a_waiting_update_ends_when_its_llm_is_shut_down(llm, server, models, threads):
    request = running(llm, ENDLESS)
    with LLM.connect(server.address) as trainer:
        update = threads.submit(trainer.update_weights, models.new.state_dict())
        later = until_requests_are_held(llm)
    with pytest.raises(EngineDeadError, match="shut down"):
        update.result(20)
    assert all(is_greedy_for(models.old, later.result(20))) and not request.finished


def test_abort_cancels_running_requests(llm, models):
    request = running(llm, ENDLESS)
    llm.update_weights(models.new.state_dict(), mode="abort")
    assert request.result().outputs[0].finish_reason == "cancelled"


@pytest.mark.parametrize("paused_first", [False, True])
def test_keep_goes_on_with_the_new_weights(paused_first, llm, models):
    request = running(llm, ENDLESS)
    if paused_first:
        llm.pause_generation("keep")
    llm.update_weights(models.new.state_dict(), mode="wait" if paused_first else "keep")
    assert llm.info.paused == paused_first
    llm.resume_generation()
    assert_serves(llm, models.new)
    llm.generate(PROMPT, SamplingParams(max_tokens=20, ignore_eos=True))  # The kept request runs beside it.
    request.abort()
    switch = is_greedy_for(models.old, request.result()).index(False)
    assert switch > 0 and all(is_greedy_for(models.new, request)[switch:])


def test_concurrent_updates_take_turns(llm, server, models, threads):
    with LLM.connect(server.address) as other:
        jobs = [(trainer, model) for trainer in (llm, other) for model in (models.old, models.new)] * 3
        versions = list(threads.map(lambda job: job[0].update_weights(job[1].state_dict()), jobs))
    assert sorted(versions) == list(range(1, 13))
    assert_serves(llm, jobs[versions.index(12)][1])


@pytest.mark.parametrize("when", ["staging", "waiting"])
def test_a_killed_trainer_leaves_the_old_weights_serving(when, llm, server, models):
    source = f"""
        import numpy
        def weights():
            yield {NORM!r}, numpy.zeros(32, "float32")
            print("staged")
            time.sleep(600 if sys.argv[2] == "staging" else 0)
        LLM.connect(sys.argv[1]).update_weights(weights())
    """
    request = running(llm, ENDLESS)
    with script(source, server.address, when) as trainer:
        assert trainer.stdout.readline() == "staged\n" and staged_bytes(llm.info.pids[0])
        later = until_requests_are_held(llm) if when == "waiting" else llm.generate_async(PROMPT, SHORT)
    assert all(is_greedy_for(models.old, later.result(20))) and not request.finished
    wait_until(lambda: not staged_bytes(llm.info.pids[0]))
    request.abort()
    assert_serves(llm, models.old)
    assert llm.update_weights(models.new_folder) == 1


def test_staging_holds_tied_weights_once_and_is_freed_by_sleep_and_by_detaching(llm, server, models):
    pid, size = llm.info.pids[0], sum(each.nbytes for each in models.new.parameters())
    with LLM.connect(server.address) as trainer:
        for _ in range(2):
            trainer.update_weights(models.new.state_dict())
            assert size <= staged_bytes(pid) < size + models.new.lm_head.weight.nbytes
        llm.sleep("kv_cache")
        assert not staged_bytes(pid)
        trainer.update_weights(models.old.state_dict())
    wait_until(lambda: not staged_bytes(pid))
    llm.wakeup()
    assert_serves(llm, models.old)


@pytest.mark.parametrize("call", ["update", "sleep"])
def test_no_old_block_or_ticket_is_used_and_readers_of_events_see_the_reset(call, llm, models):
    context_only = DisaggregatedParams(request_type="context_only")
    used, unused = (second_half(llm.generate(PROMPT, SHORT, disaggregated_params=context_only)) for _ in range(2))
    cache = CacheCopy().apply(llm.get_kv_cache_events())
    assert cache.blocks and llm.generate(PROMPT, SHORT, disaggregated_params=used).finished
    if call == "update":
        llm.update_weights(models.new.state_dict())
    else:
        llm.sleep()
        llm.wakeup()
    assert not cache.apply(llm.get_kv_cache_events(0)).blocks and not llm.get_totals()["leases"]
    cause = "the context worker's model is" if call == "update" else "has ended at the context worker: it went to sleep"
    with pytest.raises(RequestError, match=cause):
        llm.generate(PROMPT, SHORT, disaggregated_params=unused)
    assert llm.generate(PROMPT, SHORT).cached_tokens == 0
    fresh = second_half(llm.generate(PROMPT, SHORT, disaggregated_params=context_only))
    result = llm.generate(PROMPT, SHORT, disaggregated_params=fresh)
    assert all(is_greedy_for(models.new if call == "update" else models.old, result))


def test_an_update_fails_split_requests_that_have_no_blocks_yet(llm, models):
    context_only = DisaggregatedParams(request_type="context_only")
    tickets = [second_half(llm.generate(PROMPT, SHORT, disaggregated_params=context_only)) for _ in range(2)]
    batch = [llm.generate_async(PROMPT, ENDLESS) for _ in range(llm.info.limits["max_batch_size"])]
    queued = [llm.generate_async(PROMPT, SHORT, disaggregated_params=each) for each in (tickets[0], context_only)]
    llm.pause_generation("keep")
    held = llm.generate_async(PROMPT, SHORT, disaggregated_params=tickets[1])
    llm.update_weights(models.new.state_dict())
    llm.resume_generation()
    for request in queued:
        with pytest.raises(RequestError, match="dropped this split request: its weights were updated"):
            request.result(20)
    with pytest.raises(RequestError, match="the context worker's model is"):
        held.result(20)
    assert not any(request.finished for request in batch)


def test_a_pause_holds_requests_and_is_no_stall(llm, remote, models):
    kept = running(llm, ENDLESS)
    llm.pause_generation("keep")
    held, aborted = (client.generate_async(PROMPT, SHORT) for client in (remote, llm))
    generated = llm.get_totals()["generatedTokens"]
    aborted.abort()
    assert aborted.result(20).outputs[0].finish_reason == "cancelled"
    with pytest.raises(TimeoutError):
        held.result(1.2 * llm.info.limits["stall_timeout"])
    assert llm.info.paused and llm.get_totals()["generatedTokens"] == generated
    llm.resume_generation()
    assert all(is_greedy_for(models.old, held.result(20))) and not kept.finished and not llm.info.paused


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "cancelled")])
def test_a_pause_ends_running_requests_as_its_mode_says(mode, reason, llm):
    request = llm.generate_async(PROMPT, LONG if mode == "wait" else ENDLESS)
    llm.pause_generation(mode)
    assert request.result(20).outputs[0].finish_reason == reason


def test_a_pause_waits_for_a_logits_processor(llm, models, threads):
    called, may_return = threading.Event(), threading.Event()

    def processor(*arguments):
        called.set()
        may_return.wait()

    request = llm.generate_async(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True, logits_processor=processor))
    assert called.wait(20)
    update = threads.submit(llm.update_weights, models.new.state_dict(), mode="keep")
    time.sleep(0.3)
    was_done = update.done()
    may_return.set()
    assert not was_done and update.result() == 1
    assert is_greedy_for(models.old, request.result())[0] and all(is_greedy_for(models.new, request)[1:])


def test_requests_fail_by_name_while_anything_sleeps(llm, remote, models):
    kept = running(llm, LONG)
    llm.sleep(mode="keep")
    assert llm.info.sleeping == ("kv_cache", "model")
    llm.wakeup("kv_cache")
    for client in (llm, remote):
        with pytest.raises(RequestError, match=r"asleep \(model\)") as refusal:
            client.generate(PROMPT, SHORT)
        assert refusal.value.code == StatusCode.UNAVAILABLE
    llm.wakeup(["model_weights"])
    assert all(is_greedy_for(models.old, kept.result(20))) and len(kept.outputs[0].token_ids) == LONG.max_tokens

    llm.sleep()
    llm.update_weights(models.new.named_parameters())
    assert llm.info.sleeping == ("kv_cache",)
    llm.wakeup()
    assert_serves(llm, models.new)
    with pytest.raises(RequestError, match="unknown tag 'weights'; the tags are kv_cache"):
        llm.sleep("weights")


def test_every_call_needs_the_admin_scope(llm, server, models, tmp_path):
    write_key(load_key().derive(["generate", "stats", "events"]), tmp_path / "key")
    with LLM.connect(server.address, key_file=tmp_path / "key") as guest:
        updates = [lambda form=FORMS[name]: guest.update_weights(form(models)) for name in ("parameters", "folder")]
        for call in (*updates, guest.pause_generation, guest.resume_generation, guest.sleep, guest.wakeup):
            with pytest.raises(RequestError, match="admin") as refusal:
                call()
            assert refusal.value.code == StatusCode.PERMISSION_DENIED
        assert_serves(guest, models.old)


def command(*arguments, status=0):
    """Runs `tailrace` in this process, and returns what it printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output.strip()


def test_the_commands(llm, server, models, monkeypatch):
    monkeypatch.chdir(models.new_folder.parent)
    update, request = ("update-weights", models.new_folder.name, server.address), running(llm, ENDLESS)
    assert "no answer within --timeout" in command(*update, "--timeout", 0.2, status=1)
    assert_serves(llm, models.old)
    assert command("pause", server.address) == "The worker is paused, with weight version 0."
    assert request.result(20).outputs[0].finish_reason == "cancelled"
    assert "paused and asleep (kv_cache)," in command("sleep", server.address, "--tag", "kv_cache")
    assert "weight version 5." in command(*update, "--weight-version", 5)
    assert "is paused," in command("wakeup", server.address)
    assert command("resume", server.address) == "The worker is serving, with weight version 5."
    assert_serves(llm, models.new)


def test_the_http_routes_relay_a_signed_call(llm, api, models):
    instance = api.http.get("/training_state").json()["instance_id"]

    def sign(route, **body):
        return {"authorization": command("sign", route, json.dumps(body), "--instance-id", instance)}

    def post(route, **body):
        return api.http.post(route, headers=sign(route, **body), json=body)

    state = {"instance_id": instance, "weight_version": 0, "paused": True, "sleeping": []}
    keep = sign("/pause", mode="keep")
    assert "wrong signature" in error_of(api.http.post("/pause", headers=keep), 401)["message"]
    assert api.http.post("/pause?mode=keep", headers=keep).json() == state
    assert "used before" in error_of(api.http.post("/pause?mode=keep", headers=keep), 401)["message"]
    assert "signed call" in error_of(api.http.post("/resume", headers={"authorization": token()}), 403)["message"]
    assert api.http.get("/training_state").json() == state and api.metrics()["tailrace_paused"] == 1
    assert not post("/resume").json()["paused"]

    assert post("/release_memory").json()["sleeping"] == ["kv_cache", "model"]
    assert "asleep" in error_of(api.post(prompt=PROMPT), 503)["message"] and api.metrics()["tailrace_asleep"] == 1
    assert post("/resume_memory", tags=["kv_cache"]).json()["sleeping"] == ["model"]
    assert "safetensors" in error_of(post("/update_weights", folder=f"{models.folder}/none"), 400)["message"]
    assert post("/update_weights", folder=str(models.new_folder), weight_version=3).json()["weight_version"] == 3
    assert api.metrics()["tailrace_weight_version"] == 3
    assert_serves(llm, models.new)
    assert "mode" in command("sign", "/pause", '{"mode": "later"}', status=2)


def test_an_http_caller_that_leaves_ends_its_update(llm, api, models):
    body, request = json.dumps({"folder": str(models.new_folder)}), running(llm, ENDLESS)
    header = command("sign", "/update_weights", body, "--connect", api.server.address)
    with api.connect() as connection:
        head = f"POST /update_weights HTTP/1.1\r\nhost: x\r\nauthorization: {header}\r\ncontent-length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        later = until_requests_are_held(llm)
    assert all(is_greedy_for(models.old, later.result(20))) and not request.finished


def test_grpcurl_makes_signed_calls(llm, server, models):
    def grpcurl(method, **fields):
        method, body = f"tailrace.v1.Control/{method}", json.dumps(fields)
        header = "authorization: " + command("sign", method, body, "--connect", server.address)
        call = [need_tool("grpcurl"), "-plaintext", "-H", header, "-d", body, server.address, method]
        return json.loads(subprocess.run(call, stdout=subprocess.PIPE, check=True, timeout=60).stdout)["state"]

    assert grpcurl("Sleep", tags=["model"], mode="PAUSE_MODE_ABORT")["sleeping"] == ["model"]
    state = grpcurl("UpdateWeights", folder=str(models.new_folder), mode="PAUSE_MODE_KEEP", weight_version=9)
    assert state["weightVersion"] == "9"
    assert_serves(llm, models.new)


def test_a_caller_on_another_host_is_told_that_the_worker_needs_a_transfer_host():
    with pytest.raises(RequestError, match="serve it with --transfer-host"):  # It is raised before any connection.
        Sender(SimpleNamespace(address="10.77.0.2:7001"), pb.StageWeightsResponse(transfer_host="127.0.0.1"))


def test_deterministic_reaches_the_engine(llm):
    assert llm.info.deterministic


def test_two_ranks_take_an_update_and_give_their_memory_back(tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 8192, "initializer_range": 0.02}
    model = load_reference(save_tiny_model("llama", tmp_path, **sizes, max_position_embeddings=4096))
    # Each rank then has 26 MB of weights, and 17 MB of cache.
    options = {"tensor_parallel_size": 2, "skip_tokenizer_init": True, "key_file": default_key_file()}
    load_key()
    with LLM(tmp_path, **options, transfer_backend="ucx", kv_cache_config={"max_tokens": 8192}) as llm:

        def resident():
            return np.array([psutil.Process(pid).memory_info().rss for pid in llm.info.pids]) / 1e6

        with LLM.connect(llm.info.address, transport="grpc") as remote:
            for trainer in (llm, remote):
                for parameter in model.parameters():
                    parameter.data.add_(0.02 * torch.randn_like(parameter))
                trainer.update_weights(model.named_parameters())
                assert_serves(llm, model)
        llm.sleep("kv_cache")  # This also frees what is not the cache's, so that the next sleep frees the cache alone.
        llm.wakeup()
        llm.generate([[token] * 250 for token in range(32)], SamplingParams(max_tokens=1), use_tqdm=False)
        awake = resident()
        llm.sleep("kv_cache")
        without_cache = resident()
        llm.sleep()
        assert all(awake - without_cache > 12) and all(without_cache - resident() > 20)
        llm.wakeup()
        assert_serves(llm, model)

        kept = llm.generate_async(PROMPT, SamplingParams(max_tokens=4000, ignore_eos=True))
        llm.sleep(mode="keep")
        llm.update_weights({NORM: model.model.norm.weight})
        assert staged_bytes("self")
        llm._proxy.call(methods.SHUTDOWN, pb.ShutdownRequest(drain=True, drain_timeout=200))
        with pytest.raises(RequestError, match="shutting down"):  # A drain does not wait for a sleeping worker.
            kept.result(20)
    assert not staged_bytes("self")


def test_a_drain_ends_a_pause_and_finishes_its_requests(llm, server, models):
    """It ends the shared worker, so it comes last."""
    kept = running(llm, LONG)
    llm.pause_generation("keep")
    held = llm.generate_async(PROMPT, SHORT)
    llm.pause_generation("keep")  # It returns once that request has reached the worker.
    llm._proxy.call(methods.SHUTDOWN, pb.ShutdownRequest(drain=True, drain_timeout=200))
    assert [each.result(20).outputs[0].finish_reason for each in (kept, held)] == ["length"] * 2
    assert server.process.wait(20) == 0


def test_two_ranks_in_int8_equal_two_that_loaded_the_new_weights(tmp_path):
    """32 inputs share a scale. A rank has 16 of o_proj's, which cuts through such a group, and 64 of down_proj's."""
    folder = save_tiny_model("llama", tmp_path / "old", intermediate_size=128, tie_word_embeddings=True)
    model = load_reference(folder)
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "new")
    options = {"tensor_parallel_size": 2, "quantization": "int8", "skip_tokenizer_init": True}
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    with LLM(folder, **options) as updated, LLM(tmp_path / "new", **options) as loaded:
        updated.update_weights(model.named_parameters())
        assert torch.equal(*(llm.generate(PROMPT, params).context_logits for llm in (updated, loaded)))

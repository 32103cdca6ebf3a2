"""The life of tensors in shared memory."""

import gc
import multiprocessing
import os

import psutil
import pytest

from tailrace import SamplingParams
from tailrace_shm.writer import WARM_BYTES
from tailrace_tools.bench.null_engine import VOCAB_SIZE
from tests.helpers import arenas, names_held, script, scripted_llm, still_there, wait_until

pytestmark = pytest.mark.warm_start

ROW = 4 * VOCAB_SIZE


def logits(llm, token, rows=2):
    return (
        llm.generate([token], SamplingParams(max_tokens=rows, return_generation_logits=True))
        .outputs[0]
        .generation_logits
    )


def arena_bytes(llm):
    return sum(arenas(llm.info.pids[0]).values())


def test_a_tensor_is_a_writable_view_of_the_arena_with_storage_of_its_own():
    with scripted_llm() as llm:
        tensor = logits(llm, 5)
        spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "tailrace-arena" in line]  # noqa: SIM115
        assert any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
        assert tensor.untyped_storage().nbytes() == 2 * ROW and (tensor.add_(1) == 6).all()


def test_dropped_regions_are_used_again_without_a_garbage_collection():
    gc.disable()
    try:
        with scripted_llm() as llm:
            assert len({logits(llm, token).data_ptr() for token in range(50)}) <= 3
    finally:
        gc.enable()


def test_thousands_of_kept_tensors_never_change_and_count_against_no_limit():
    with scripted_llm(max_logits_bytes=20 * ROW) as llm:
        llm.generate([1])
        descriptors = psutil.Process().num_fds()
        params = SamplingParams(max_tokens=8, stop_token_ids=list(range(2000)), return_generation_logits=True)
        kept = [row.outputs[0].generation_logits for row in llm.generate([[n] for n in range(2000)], params)]
        assert psutil.Process().num_fds() <= descriptors + 2
        del kept[1::2]
        for token in range(20):
            logits(llm, 40_000 + token)
    assert all(tensor.shape == (1, VOCAB_SIZE) and (tensor == 2 * n).all() for n, tensor in enumerate(kept))


def test_pages_go_back_beyond_a_small_reserve():
    with scripted_llm() as llm:
        kept = [logits(llm, 5, rows=500) for _ in range(5)]
        assert arena_bytes(llm) >= 2500 * ROW > WARM_BYTES
        kept.clear()
        wait_until(lambda: arena_bytes(llm) <= WARM_BYTES)


@pytest.mark.cold_start
@pytest.mark.parametrize("how", ["abort", "drop"])
def test_an_aborted_or_dropped_request_leaves_nothing(how):
    gc.collect()
    before = set(arenas()), names_held(psutil.Process())
    with scripted_llm(pace=0.001) as llm:
        addresses = set()
        for _ in range(10):
            params = SamplingParams(max_tokens=30, return_generation_logits=True, return_context_logits=True)
            output = llm.generate_async([5, 6], params, streaming=True)
            addresses.add(next(output).context_logits.data_ptr())
            output.abort() if how == "abort" else None
            del output
            wait_until(lambda: not llm._proxy.ledger.requests)
        assert len(addresses) <= 3 and arena_bytes(llm) <= 3 * 32 * ROW
        names = names_held(psutil.Process(), psutil.Process(llm.info.pids[0])) - before[1]
    assert set(arenas()) <= before[0] and names and not still_there(names)


def test_after_shutdown_a_kept_tensor_holds_only_its_own_pages():
    before = set(arenas())
    with scripted_llm() as llm:
        kept, dropped = logits(llm, 5), logits(llm, 6, rows=100)
    del dropped
    assert [size for inode, size in arenas().items() if inode not in before] == [2 * ROW] and (kept == 5).all()
    del kept
    assert set(arenas()) <= before


@pytest.mark.cold_start
def test_a_forked_childs_tensor_stays_as_it_was():
    """In a program of its own, since pytest's process has the threads of other tests' libraries."""
    with script("from tests.sdk.test_logits import keep_across_fork\nkeep_across_fork()") as process:
        assert process.wait(120) == 0


def keep_across_fork():
    context = multiprocessing.get_context("fork")
    with scripted_llm() as llm:
        array, overwritten = logits(llm, 5).numpy(), context.Event()

        def check(array):
            overwritten.wait(60)
            os._exit(0 if (array == 5).all() else 1)

        child = context.Process(target=check, args=(array,))
        child.start()
        del array
        for token in range(6, 20):
            logits(llm, token)
    overwritten.set()
    child.join(60)
    assert child.exitcode == 0

"""One suite for both back ends. The peer is a process of its own."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from grpc import StatusCode

from tailrace import RequestError, TailraceError
from tailrace_executor.transfer import DataPlane
from tailrace_executor.transfer.peers import Peer
from tailrace_rpc.auth.keys import Key, write_key
from tests.helpers import BACKENDS, script, wait_until

pytestmark = pytest.mark.warm_start

MIB = 1 << 20
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@contextlib.contextmanager
def peer_process(backend, port=0, timeout=30):
    source = """
        from tailrace_executor.transfer import DataPlane
        plane = DataPlane(sys.argv[1], port=int(sys.argv[2]), timeout=float(sys.argv[3]), capacity=300 << 20)
        print(plane.address)
        sys.stdin.read()
    """
    with script(source, backend, port, timeout, stdin=subprocess.PIPE) as process:
        yield process, process.stdout.readline().strip()


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def other(backend):
    with peer_process(backend) as started:
        yield started


@pytest.fixture(scope="module")
def plane(backend):
    with DataPlane(backend) as plane:
        yield plane


@pytest.fixture(params=["here", "peer"])
def peer(request, other):
    return other[1] if request.param == "peer" else None


def random_bits(dtype, *shape):
    """Any pattern, so NaNs with payloads too."""
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def test_every_dtype_arrives_bit_for_bit(plane, peer):
    for dtype in DTYPES:
        sent = random_bits(dtype, 37, 129)
        plane.put("t", sent, peer)
        got = plane.get("t", sent.shape, dtype, peer)
        assert got.dtype == dtype and torch.equal(got.view(torch.uint8), sent.view(torch.uint8))


def test_any_layout_and_size(plane, peer):
    base = torch.randn(6, 8)
    odd = [base.T, base[::2, 1], base[2, 3], base[:0], base[0].expand(3, 8), torch.complex(base, base).conj()]
    for sent in [*odd, base[:1, 1], base.clone().requires_grad_(), torch.arange(9 * MIB + 3, dtype=torch.int32)]:
        plane.put("t", sent, peer)
        assert torch.equal(plane.get("t", sent.shape, sent.dtype, peer), sent)
    plane.put("t", base, peer)
    for out in (torch.empty(6, 8), torch.empty(8, 6).T):
        assert plane.get("t", (6, 8), torch.float32, peer, out=out) is out and torch.equal(out, base)


def test_what_is_stored_is_a_copy(plane, peer):
    plane.put("t", sent := torch.ones(4), peer)
    sent.zero_()
    plane.get("t", [4], torch.float32, peer).zero_()
    assert plane.get("t", [4], torch.float32, peer).tolist() == [1] * 4


def test_a_bad_get_names_its_cause_and_the_next_works(plane, peer):
    plane.put("t", torch.ones(2, 3), peer)
    for shape, dtype in [((3, 2), torch.float32), ((2, 3), torch.int32), ((2, 4), torch.float32)]:
        with pytest.raises(RequestError, match=r"is float32 \[2, 3\], not"):
            plane.get("t", shape, dtype, peer)
    assert plane.get("t", (2, 3), torch.float32, peer).sum() == 6
    plane.release("t", peer)
    plane.release("t", peer)
    with pytest.raises(RequestError, match="no tensor 't'") as caught:
        plane.get("t", (2, 3), torch.float32, peer)
    assert caught.value.code == StatusCode.NOT_FOUND


def test_a_full_pool_refuses_until_there_is_room(plane, other):
    large, address = torch.zeros(160 * MIB, dtype=torch.uint8), other[1]
    plane.put("a", large, address)
    with pytest.raises(RequestError, match="no room for 160 MiB") as caught:
        plane.put("b", large, address)
    assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED
    plane.release("a", address)
    plane.put("b", large, address)
    plane.release("b", address)


def test_many_threads_in_both_directions(backend, plane):
    def swap(number):
        here, there = (plane, second) if number % 2 else (second, plane)
        here.put(f"n{number}", sent := torch.full([1000 + number], number), there.address)
        for got in (
            there.get(f"n{number}", sent.shape, sent.dtype),
            here.get(f"n{number}", sent.shape, sent.dtype, there.address),
        ):
            assert torch.equal(got, sent)

    with DataPlane(backend) as second, ThreadPoolExecutor(8) as threads:
        list(threads.map(swap, range(64)))


def test_an_idle_peer_uses_no_cpu_and_listens_on_loopback_alone(plane, other):
    plane.put("t", torch.ones(1), other[1])
    process = psutil.Process(other[0].pid)
    listening = [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len(listening) > 1 and {host.removeprefix("::ffff:") for host in listening} == {"127.0.0.1"}
    before = sum(process.cpu_times()[:2])
    time.sleep(3)
    assert sum(process.cpu_times()[:2]) - before < 0.1


def test_strangers_are_refused(backend, other, tmp_path):
    write_key(Key.generate(), tmp_path / "key")
    with DataPlane(backend, key_file=tmp_path / "key") as stranger, pytest.raises(RequestError) as caught:
        stranger.put("t", torch.ones(1), other[1])
    assert caught.value.code == StatusCode.UNAUTHENTICATED
    if backend == "ucx":
        with DataPlane("torch") as mismatched, pytest.raises(RequestError, match="back end is ucx, not torch"):
            mismatched.put("t", torch.ones(1), other[1])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_peer_that_fails_mid_transfer_costs_only_that_transfer(backend, number):
    out = torch.zeros(250 * MIB, dtype=torch.uint8)
    with DataPlane(backend, timeout=4) as plane:
        with peer_process(backend) as (process, address):

            def strike():
                while not out[0]:
                    time.sleep(0.0005)
                os.kill(process.pid, number)

            plane.put("t", torch.ones_like(out), address)
            threading.Thread(target=strike, daemon=True).start()
            with pytest.raises(RequestError, match=f"the link to {address} broke during the transfer") as caught:
                plane.get("t", out.shape, out.dtype, address, out=out)
            assert caught.value.code == StatusCode.UNAVAILABLE and not out.all()
        with peer_process(backend, port=address.rpartition(":")[2]):
            plane.put("t", torch.ones(3), address)
            assert plane.get("t", [3], torch.float32, address).sum() == 3


def test_a_restarted_peer_is_met_again_and_closing_leaves_nothing(backend, plane):
    def threads():
        return sum(thread.name == "tailrace-link" for thread in threading.enumerate())

    before, port = threads(), 0
    for _ in range(2):
        with DataPlane(backend, port=port) as second:
            plane.put("t", torch.ones(3), second.address)
            assert second.get("t", [3], torch.float32).sum() == 3
        port = int(second.address.rpartition(":")[2])
    wait_until(lambda: threads() <= before)
    with pytest.raises(TailraceError, match="closed"):
        second.get("t", [3], torch.float32)
    with pytest.raises(RequestError, match=second.address):
        plane.get("t", [3], torch.float32, second.address)


@pytest.mark.cold_start
def test_a_process_that_never_closes_its_plane_exits_cleanly(backend, plane):
    with peer_process(backend) as (process, address):
        plane.put("t", torch.ones(3), address)
        process.stdin.close()
        assert process.wait(20) == 0


def test_a_put_that_comes_too_late_overwrites_nothing(backend, monkeypatch):
    with DataPlane(backend, timeout=5) as late, DataPlane(backend, timeout=2) as owner:
        late.put("t", torch.zeros(1), owner.address)
        call = Peer._call

        def stall(peer, ask):
            answer = call(peer, ask)
            wait_until(lambda: not owner._service._links)
            owner.put("mine", torch.ones(MIB))
            return answer

        monkeypatch.setattr(Peer, "_call", stall)
        with pytest.raises(RequestError, match="broke"):
            late.put("theirs", torch.full([MIB], 7.0), owner.address)
        assert owner.get("mine", [MIB], torch.float32).eq(1).all()


@pytest.mark.cold_start
def test_a_forked_child_cannot_use_the_plane():
    source = """
        import torch
        from tailrace_executor.transfer import DataPlane
        plane = DataPlane()
        plane.put("t", torch.ones(3))
        if not os.fork():
            try:
                plane.release("t")
            except TailraceError as error:
                print(error)
            plane.close()
            os._exit(0)
        os.wait()
        print(plane.get("t", [3], torch.float32).tolist())
    """
    with script(source) as process:
        assert "forked" in process.stdout.readline() and process.stdout.readline() == "[1.0, 1.0, 1.0]\n"


def test_bad_settings(monkeypatch):
    for options, cause in [
        ({"backend": "mpi"}, "torch or ucx"),
        ({"host": "192.0.2.1"}, "not an address of this host"),
        ({"capacity": 0}, "capacity must be above 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            DataPlane(**options)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"tailrace\[ucx\]"):
        DataPlane("ucx")

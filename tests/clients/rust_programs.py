"""Running the Rust router and examples, calling through them, and cutting their connections."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from typing import NamedTuple

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.auth.signing import make_token
from tailrace_rpc.v1.inference_pb2 import GenerateRequest
from tailrace_rpc.v1.inference_pb2_grpc import InferenceStub
from tests.helpers import FOREVER, ROOT, running
from tests.serving import Server

CRATE = ROOT / "clients" / "rust"
ROUTER = CRATE / "target" / "debug" / "tailrace-router"
EXAMPLES = ROUTER.with_name("examples")


def token(scopes=("generate",), seconds=600, key=None):
    return make_token((key or load_key()).derive(scopes), int(time.time()) + seconds)


def request(prompt, salt="", max_tokens=1, **params):
    field = {str: "prompt", dict: "chat", list: "prompt_token_ids"}[type(prompt)]
    given = {field: {"ids": prompt} if isinstance(prompt, list) else prompt}
    return GenerateRequest(**given, cache_salt=salt, sampling_params={"max_tokens": max_tokens, **params})


class Served(NamedTuple):
    worker: str | None
    cached_tokens: int
    tokens: list


class Caller:
    """Calls Inference with a token, on a worker or a router alike."""

    def __init__(self, address, ca=None):
        # With its probes, gRPC would buffer whole replies for a caller that reads nothing.
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
        if ca:
            self.channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(ca.read_bytes()), options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.stub = InferenceStub(self.channel)
        self.metadata = [("authorization", token())]

    def start(self, *arguments, **params):
        return self.stub.Generate(request(*arguments, **params), metadata=self.metadata, timeout=60)

    def hold(self, prompt):
        """A request that runs until it is cancelled."""
        call = self.start(prompt, max_tokens=FOREVER, ignore_eos=True)
        next(call)
        return call

    def generate(self, *arguments, **params):
        call = self.start(*arguments, **params)
        replies = list(call)
        tokens = [token for reply in replies for token in reply.delta.token_ids]
        return Served(worker_of(call), sum(reply.computed.cached_tokens for reply in replies), tokens)

    def is_ready(self, service=""):
        reply = HealthStub(self.channel).Check(HealthCheckRequest(service=service), timeout=10)
        return reply.status == HealthCheckResponse.SERVING


def worker_of(call):
    return dict(call.initial_metadata()).get("tailrace-worker")


@contextlib.contextmanager
def routing(workers, *flags, ca=None):
    """A router that is ready, with a `caller` connected to it."""
    named = [word for worker in workers for word in ("--worker", worker.address)]
    with running(ROUTER, *named, "--listen", "127.0.0.1:0", *flags) as process:
        router = Server(process, "", [])
        router.address = router.read_until("Listening on ").split()[-1]
        router.read_until("Ready")
        router.caller = Caller(router.address, ca)
        with router.caller.channel:
            yield router


class Follower:
    """The `follow` example."""

    def __init__(self, stack, address):
        self.process = stack.enter_context(running(EXAMPLES / "follow", address, stdin=subprocess.PIPE))

    def view(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def holds(self, blocks):
        view = self.view()
        return view["current"] and {name: (parent, tokens) for name, parent, tokens in view["blocks"]} == blocks


class Cable:
    """A TCP relay to a worker, which a test can cut and mend."""

    def __init__(self, stack, address):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_per_connection = float("inf")  # In each direction; then it is cut.
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            threading.Thread(target=self._pump, args=(near, far), daemon=True).start()
            self._pump(far, near)

    def _pump(self, source, sink):
        carried = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (carried := carried + len(data)) > self.bytes_per_connection:
                    self.cuts += 1
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

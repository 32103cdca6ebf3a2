"""What many tests share."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import psutil
from tailrace.v1.telemetry_pb2 import FetchStatsRequest

from tailrace import LLM
from tailrace._telemetry.feeds import as_dict

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
TAILRACE = str(Path(sys.executable).with_name("tailrace"))
SCRIPTED, ECHO = "tests.engines:ScriptedEngine", "tests.engines:EchoEngine"
BACKENDS = ["torch", "ucx"]
FOREVER = 1_000_000


def scripted(pace=0.0, load_seconds=0.0, **options):
    """Arguments of LLM for the engine that repeats its prompt, one token every `pace` seconds."""
    model = json.dumps({"pace": pace, "load_seconds": load_seconds})
    return {"model": model, "engine": SCRIPTED, "skip_tokenizer_init": "tokenizer" not in options, **options}


def scripted_llm(**options):
    return LLM(**scripted(**options))


def wait_until(condition, seconds=20.0):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def second_half(output):
    """The parameters that go on from a context-only result."""
    return replace(output.outputs[0].disaggregated_params, request_type="generation_only")


def arenas(pid="self"):
    """The bytes in memory of each arena that a process has open."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "tailrace-arena" in os.readlink(link):
                stat = link.stat()
                sizes[stat.st_ino] = stat.st_blocks * 512
    return sizes


def names_held(*processes):
    """What the processes could leave behind: the names of their Unix sockets, and their files in /dev/shm."""
    names = set()
    for process in processes:
        names |= {each.laddr for each in process.net_connections("unix") if each.laddr}
        names |= set(re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text()))
        names |= {file.path for file in process.open_files() if file.path.startswith("/dev/shm/")}
    return names


def still_there(names):
    bound = {line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()}
    return {name for name in names if name in bound or os.path.exists(name)}


def idle_stats(llm):
    """The newest record, once the worker has nothing left to run."""

    def if_idle():
        (record,) = llm._stats.fetch(FetchStatsRequest(latest=True, wait_seconds=20)).stats
        return not record.num_active_requests and not record.num_queued_requests and as_dict(record)

    return wait_until(if_idle, 60)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def script(source, *arguments, prefix=(), **options):
    """Runs Python source as a user's program, with its output on a pipe."""
    prelude = "import os, sys, time\nfrom tailrace import *\nfrom tests.helpers import *\n"
    command = [*prefix, sys.executable, "-u", "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    return running(*command, cwd=ROOT, **options)


class CacheCopy:
    """A reader's copy of the cached blocks, kept from the SDK's events, which it also checks."""

    def __init__(self):
        self.blocks = {}
        self.snapshots = 0

    def apply(self, events):
        for event in events:
            data = event["data"]
            self.snapshots += event.get("snapshot") == "end"
            if data["type"] == "created":
                self.blocks.clear()
            elif data["type"] == "removed":
                for block_hash in data["block_hashes"]:
                    del self.blocks[block_hash]
            else:
                parent = data["parent_hash"]
                assert parent is None or parent in self.blocks, "a stored block has an unknown parent"
                for block in data["blocks"]:
                    assert block["block_hash"] and block["block_hash"] not in self.blocks
                    self.blocks[block["block_hash"]] = (parent, [token["token_id"] for token in block["tokens"]])
                    parent = block["block_hash"]
        return self

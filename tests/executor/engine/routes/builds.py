"""Builds of the kernels for instructions that this CPU may not have."""

import contextlib
import ctypes
import functools
import os
import struct
import subprocess
from pathlib import Path

from tailrace_executor.engine.routes.kernels.library import Library, load, usable_builds
from tests.serving import need_tool

HERE = Path(__file__).parent
KERNELS = HERE.parents[3] / "kernels"
FLAGS = ["-fopenmp", "-fno-strict-aliasing", "-Wno-psabi", f"-I{KERNELS}", *KERNELS.glob("*.c"), "-lm"]
ALL = [*usable_builds(), "emulated avx512bf16", "arm64"]


@contextlib.contextmanager
def open_build(name, folder):
    path = folder / "kernels"
    if name == "emulated avx512bf16":
        subprocess.run(
            ["cc", "-O1", "-shared", "-fPIC", "-include", HERE / "emulated.h", *FLAGS, "-o", path], check=True
        )
        yield Library(str(path))
    elif name == "arm64":
        compiler, qemu = need_tool("aarch64-linux-gnu-gcc"), need_tool("qemu-aarch64")
        options = ["-O2", "-ffp-contract=fast", "-static", "-DINLINE=static inline"]
        subprocess.run([compiler, *options, HERE / "remote_kernels.c", *FLAGS, "-o", path], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        with subprocess.Popen([qemu, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            yield RemoteLibrary(process)
    else:
        yield load(name)


class RemoteLibrary:
    """A `Library` whose kernels run in `remote_kernels.c`. It packs as the portable build does, which it is."""

    def __init__(self, process):
        self._process = process
        calls = (functools.partial(self._call, number) for number in range(4))
        self.linear, self.embed, self.attention, self.run_experts = calls

    def __getattr__(self, name):
        return getattr(load("portable"), name)

    def _call(self, function, *arguments):
        numbers = [each if isinstance(each, int) else ctypes.addressof(each) for each in arguments]
        self._write(struct.pack("6q", *[function, *numbers, 0][:6]))
        while True:
            request, address, size = struct.unpack("3q", self._process.stdout.read(24))
            match ("done", "fetch", "put")[request]:
                case "done":
                    return
                case "fetch":
                    self._write(ctypes.string_at(address, size))
                case "put":
                    ctypes.memmove(address, self._process.stdout.read(size), size)

    def _write(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()

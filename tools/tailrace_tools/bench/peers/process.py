"""Runs `contender.py` in a process, and keeps it off the CPU between its turns."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click
import psutil

from tailrace_tools.bench.peers.workload import Workload


class ContenderError(click.ClickException):
    """A contender ended, or gave a wrong answer."""


class TimeLimitError(ContenderError):
    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(f"{name} did not finish in {seconds:g} s")
        self.seconds = seconds


class ContenderProcess:
    """The function `factory` of `contender.py`, run by `python`.

    Engines spin for a while after their work, and some poll for ever. So after each `run`, the process and its
    descendants are stopped until the next.
    """

    def __init__(self, name: str, python: str, factory: str, arguments: dict[str, Any]) -> None:
        self._name = name
        # Tensor-parallel ranks would take a long stop for each other's death. They sleep when idle.
        self._can_stop = arguments.get("options", {}).get("tensor_parallel_size", 1) == 1
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command = [python, "-P", str(Path(__file__).with_name("contender.py")), factory, json.dumps(arguments)]
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, start_new_session=True
            )
        except OSError as error:
            self._log.close()
            raise ContenderError(f"{name} failed:\n{error}") from None
        self.outputs: list[list[int]] = []  # From the latest `run`.
        self.facts: dict[str, Any] = {}  # What the engine says of its precision.

    def run(self, workload: Workload, time_limit: float | None) -> float:
        """Returns the seconds that the engine took. After an error, the process is good only for `close`."""
        assert self._process.stdin and self._process.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([workload.prompts, workload.counts]), file=self._process.stdin, flush=True)
        if time_limit and not select.select([self._process.stdout], [], [], time_limit)[0]:
            raise TimeLimitError(self._name, time_limit)
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise ContenderError(f"{self._name} failed:\n{''.join(self._log.readlines()[-8:]).rstrip()}")
        if self._can_stop:
            self._signal(signal.SIGSTOP)
        seconds, self.outputs, self.facts = json.loads(answer)
        if list(map(len, self.outputs)) != workload.counts:
            raise ContenderError(f"{self._name} did not give each row its output_tokens: do they fit the context?")
        return float(seconds)

    def peak_memory(self) -> int:
        """The sum of the family's resident high-water marks."""
        total = 0
        for each in self._family():
            with contextlib.suppress(OSError):  # It has ended since it was listed.
                status = Path(f"/proc/{each.pid}/status").read_text()
                total += sum(int(kib) << 10 for kib in re.findall(r"VmHWM:\s*(\d+) kB", status))
        return total

    def close(self) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._log, self._process:
            pass

    def _family(self) -> list[psutil.Process]:
        """The process and its descendants."""
        leader = psutil.Process(self._process.pid)
        return [leader, *leader.children(recursive=True)]

    def _signal(self, number: int) -> None:
        """Signals every process group in the family. Tailrace's worker has a group of its own."""
        groups = {self._process.pid}
        for each in self._family():
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(each.pid))
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

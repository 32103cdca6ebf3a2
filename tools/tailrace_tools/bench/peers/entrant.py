"""One row of the comparison: an engine at a precision, from its launch to its choice of settings."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click

from tailrace_tools.bench.peers.process import ContenderError, ContenderProcess, TimeLimitError
from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import Precision

# Lists the settings to try on a workload, the engine's defaults first.
Candidates = Callable[[Workload], list[dict[str, Any]]]

_LAUNCH_SECONDS = 900  # A peer's limit for starting, and for warming up. vLLM compiles its model for minutes.


@dataclass(eq=False)
class Entrant:
    engine: str
    precision: Precision  # What is expected, until the engine has started and said what it runs in.
    python: str
    factory: str
    arguments: dict[str, Any]
    candidates: Candidates | None = None
    is_peer: bool = True
    is_default: bool = False  # Whether the engine chooses the precision itself.
    time_limit: float | None = None  # The seconds that one run of a workload may take.
    mean_kl: float | None = None
    launch_seconds: list[float] = field(default_factory=list)  # For each launch, the time until its first token.
    settings: dict[str, Any] = field(default_factory=dict)  # The candidate in use.
    launch_error: ContenderError | None = None
    _process: ContenderProcess | None = None

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision.name}"

    @property
    def process(self) -> ContenderProcess:
        assert self._process
        return self._process

    def launch(self, workload: Workload, times: int) -> None:
        """Starts the engine `times` times, and leaves the last running, warmed up."""
        for _ in range(times):
            self.launch_seconds.append(self._start(workload, self._candidates(workload)[0]))
        if self.process.facts:
            self.precision = Precision.of_worker(self.process.facts)

    def prepare(self, workload: Workload, *, tune: bool) -> None:
        """Leaves the engine running, with its fastest settings for this workload, or else with its defaults."""
        candidates = self._candidates(workload)
        self._switch_to(self._fastest(candidates, workload) if tune and candidates[1:] else candidates[0], workload)

    def run(self, workload: Workload) -> float:
        """Returns the output tokens per second."""
        rate = sum(workload.counts) / self.process.run(workload, self.time_limit)
        click.echo(f"{self.name}: {rate:.1f} tokens/s", err=True)
        return rate

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _candidates(self, workload: Workload) -> list[dict[str, Any]]:
        return self.candidates(workload) if self.candidates else [{}]

    def _fastest(self, candidates: list[dict[str, Any]], workload: Workload) -> dict[str, Any]:
        """Runs each candidate once, for no longer than the fastest so far took."""
        best, best_seconds = None, None
        errors: list[ContenderError] = []
        for candidate in candidates:
            try:
                self._switch_to(candidate, workload)
                seconds = self.process.run(workload, best_seconds or self.time_limit)
                outcome = f"{sum(workload.counts) / seconds:.1f} tokens/s"
                if not best_seconds or seconds < best_seconds:
                    best, best_seconds = candidate, seconds
            except ContenderError as error:
                self.close()
                errors.append(error)
                outcome = "slower" if best and isinstance(error, TimeLimitError) else error.message
            click.echo(f"{self.name} with {describe_settings(candidate)}: {outcome}", err=True)
        if best is None:
            raise errors[0]
        return best

    def _switch_to(self, settings: dict[str, Any], workload: Workload) -> None:
        if not self._process or settings != self.settings:
            self._start(workload, settings)

    def _start(self, workload: Workload, settings: dict[str, Any]) -> float:
        """Starts a new process and warms it up. Returns the seconds until its first token."""
        self.close()
        limit = max(self.time_limit, _LAUNCH_SECONDS) if self.time_limit else None
        began = time.perf_counter()
        self.settings = settings
        self._process = ContenderProcess(self.engine, self.python, self.factory, self.arguments | settings)
        try:
            self._process.run(workload.first_token(), limit)
            seconds = time.perf_counter() - began
            self._process.run(workload.warm_up(), limit)
        except TimeLimitError:  # Unlike a slow run, this says nothing of the engine's speed on the workload.
            raise ContenderError(f"{self.engine} did not start in {limit:g} s") from None
        return seconds


def describe_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())

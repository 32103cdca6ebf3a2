"""Launches the entrants, and has them take turns on a workload.

A peer that fails or runs out of time stays in the results, with the reason. A failure of Tailrace ends the command.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import click

from tailrace_tools.bench.measure import take_turns
from tailrace_tools.bench.peers.entrant import Entrant
from tailrace_tools.bench.peers.process import ContenderError
from tailrace_tools.bench.peers.workload import Workload


@dataclass(eq=False)
class Result:
    """What one entrant did on one workload. With an `error`, the other fields mean nothing."""

    entrant: Entrant
    error: ContenderError | None = None
    rates: list[float] = field(default_factory=list)  # Output tokens per second, by round.
    outputs: list[list[int]] = field(default_factory=list)  # From the last round.
    peak_bytes: int = 0


def launch_all(entrants: Iterable[Entrant], workload: Workload, launches: int) -> list[Entrant]:
    """Returns the entrants, without those that would repeat a peer's default."""
    launched: list[Entrant] = []
    for each in entrants:
        if any(other.is_default and other.name == each.name for other in launched):
            continue
        if each.engine == "in-process":  # It has no worker to ask, and has the options of the first entrant.
            each.precision = launched[0].precision
        click.echo(f"Starting {each.name}", err=True)
        try:
            each.launch(workload, launches)
        except ContenderError as error:
            each.launch_error = _withdraw(each, error)
        launched.append(each)
    return launched


def run_workload(entrants: Iterable[Entrant], workload: Workload, rounds: int, *, tune: bool) -> list[Result]:
    results = [Result(each, each.launch_error) for each in entrants]
    for result in results:
        if not result.error:
            try:
                result.entrant.prepare(workload, tune=tune)
            except ContenderError as error:
                result.error = _withdraw(result.entrant, error)
    for result, rates in take_turns({each: partial(_take_turn, each, workload) for each in results}, rounds).items():
        result.rates = rates
    return results


def _take_turn(result: Result, workload: Workload) -> float:
    if result.error:
        return 0.0
    try:
        rate = result.entrant.run(workload)
    except ContenderError as error:
        result.error = _withdraw(result.entrant, error)
        return 0.0
    result.outputs, result.peak_bytes = result.entrant.process.outputs, result.entrant.process.peak_memory()
    return rate


def _withdraw(entrant: Entrant, error: ContenderError) -> ContenderError:
    if not entrant.is_peer:
        raise error
    entrant.close()
    click.echo(error.message, err=True)
    return error

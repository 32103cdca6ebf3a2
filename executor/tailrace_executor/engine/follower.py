"""The life of a rank other than 0: load its share of the model, then run the steps that it is sent."""

import os
import signal
import sys
from concurrent.futures import Future
from typing import NoReturn

import torch

from tailrace_executor.engine.model import checkpoint as hf
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_executor.engine.parallel.ranks import join_launch
from tailrace_executor.engine.runner import check_checkpoint, load_runner
from tailrace_rpc.errors import describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig


def follow_launch(config: WorkerConfig, launch: Launch) -> NoReturn:
    check_checkpoint(config, hf.Checkpoint(config))  # If rank 0 refuses the model, it never comes to meet.
    follow(config, join_launch(config, launch))


@torch.no_grad()
def follow(config: WorkerConfig, group: Group) -> NoReturn:
    def leave(cause: str | None) -> NoReturn:
        if cause:
            print(f"Rank {group.place.rank} exits: {cause}", file=sys.stderr, flush=True)
        os._exit(1 if cause else 0)  # The main thread may be deep in a step, or waiting for one.

    def on_ending(ending: "Future[str | None]") -> None:
        leave(ending.result())

    group.ending.add_done_callback(on_ending)
    for number in (signal.SIGTERM, signal.SIGINT):  # A launcher sends these to all ranks, and rank 0 drains first.
        signal.signal(number, signal.SIG_IGN)
    try:
        runner = load_runner(config, hf.Checkpoint(config), group, lambda stage: None)
        with torch.inference_mode():
            while True:
                runner.forward(runner.cache, group.receive_step(), lambda: None)
    except Exception as error:
        leave(describe(error))

"""A follower is a tensor-parallel rank other than 0. It loads its shard, then runs the steps that rank 0 sends."""

import os
import signal
import sys
from typing import NoReturn

import torch

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.parallel.group import Command, Group
from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_executor.engine.parallel.ranks import join_launch
from tailrace_executor.engine.routes.step_input import decode_step
from tailrace_executor.engine.runner import check_checkpoint, load_runner
from tailrace_executor.engine.trainable import ModelState
from tailrace_rpc.errors import describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig


def follow_launch(config: WorkerConfig, launch: Launch) -> NoReturn:
    """For a follower that torchrun, mpirun or srun started."""
    # Rank 0 never joins the group if it refuses the model, so refuse it here too rather than wait.
    check_checkpoint(config, Checkpoint(config))
    follow(config, join_launch(config, launch))


@torch.no_grad()
def follow(config: WorkerConfig, group: Group) -> NoReturn:
    def exit_now(cause: str | None) -> NoReturn:
        if cause:
            print(f"Rank {group.place.rank} exits: {cause}", file=sys.stderr, flush=True)
        os._exit(1 if cause else 0)  # The main thread may be deep in a step, or waiting for one.

    group.ending.add_done_callback(lambda ending: exit_now(ending.result()))
    # A launcher sends these to every rank. Followers must keep running steps while rank 0 drains its requests.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    try:
        checkpoint = Checkpoint(config)
        runner = load_runner(config, checkpoint, group, lambda stage: None)
        state = ModelState(checkpoint, [runner], group, lambda: None)
        with torch.inference_mode():
            while True:
                command, *numbers = group.receive_broadcast()
                if command != Command.STEP:
                    state.obey(Command(command), numbers)
                    continue
                step, copies = decode_step(numbers)
                runner.cache.copy(copies)
                runner.route.forward(runner.cache, step, lambda: None)
    except Exception as error:
        exit_now(describe(error))

"""Reads this process's place from the environment that torchrun, mpirun or srun gives it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tailrace_rpc.errors import LoadError
from tailrace_rpc.host.addresses import is_loopback

# Rank, size, rank on this host, ranks on this host. One launcher may run under another, so the innermost is first.
_VARIABLES = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This process's place among the ranks that a launcher started, and where they meet."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    master_host: str
    master_port: int
    attempt: str | None  # Set where the launcher serves the store itself, and may start the ranks again.

    @property
    def on_loopback(self) -> bool:
        """Whether all that we bind can be."""
        one_host = self.local_size == self.size
        return one_host and (self.attempt is not None or is_loopback(self.master_host))


def find_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None unless a launcher started several ranks."""

    def number(name: str, default: int = 0) -> int:
        # Slurm counts the tasks of each node as, say, "4(x2),3".
        if not (found := re.fullmatch(r"([0-9]+)([(,].*)?", environment.get(name, str(default)))):
            raise LoadError(f"${name} must be a whole number, not {environment[name]!r}")
        return int(found[1])

    found = [names for names in _VARIABLES if all(name in environment for name in names[:2])]
    # Under srun, MPI's own variables may be there in part.
    names = next((each for each in found if each[2] in environment), next(iter(found), None))
    if names is None or (size := number(names[1])) < 2:
        return None
    if (rank := number(names[0])) >= size:
        raise LoadError(f"${names[0]} is {rank}, and ${names[1]} only {size}")
    local_size = number(names[3], size)
    if local_size < size and "MASTER_ADDR" not in environment:
        raise LoadError("the ranks are on several hosts: set $MASTER_ADDR to the address of rank 0's")
    own_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Launch(
        rank=rank,
        size=size,
        local_rank=number(names[2], rank),
        local_size=local_size,
        master_host=environment.get("MASTER_ADDR", "127.0.0.1"),
        master_port=number("MASTER_PORT", 29500),
        attempt=environment.get("TORCHELASTIC_RESTART_COUNT", "0") if own_store else None,
    )

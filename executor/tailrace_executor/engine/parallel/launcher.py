"""Reads this process's rank from the environment variables that torchrun, mpirun or srun set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tailrace_rpc.errors import LoadError
from tailrace_rpc.host.addresses import is_loopback

# Each launcher's names for: rank, world size, rank on this host, ranks on this host.
# One launcher may run under another, as torchrun does under srun, so the innermost comes first.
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
    # torchrun's restart count, where it serves the rendezvous store itself and may restart the ranks. Otherwise None.
    attempt: str | None

    @property
    def on_loopback(self) -> bool:
        """Whether every socket that the ranks open can listen on loopback alone."""
        one_host = self.local_size == self.size
        return one_host and (self.attempt is not None or is_loopback(self.master_host))


def find_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Returns None unless a launcher started several ranks."""

    def number(name: str, default: int = 0) -> int:
        # Slurm counts the tasks of each node as, say, "4(x2),3".
        if not (found := re.fullmatch(r"([0-9]+)([(,].*)?", environment.get(name, str(default)))):
            raise LoadError(f"${name} must be a whole number, not {environment[name]!r}")
        return int(found[1])

    found = [names for names in _VARIABLES if all(name in environment for name in names[:2])]
    if not found:
        return None
    # srun sets some of MPI's variables too, so prefer a launcher whose local rank is also set.
    complete = [names for names in found if names[2] in environment]
    rank_name, size_name, local_rank_name, local_size_name = (complete or found)[0]
    if (size := number(size_name)) < 2:
        return None
    if (rank := number(rank_name)) >= size:
        raise LoadError(f"${rank_name} is {rank}, and ${size_name} only {size}")
    local_size = number(local_size_name, size)
    if local_size < size and "MASTER_ADDR" not in environment:
        raise LoadError("the ranks are on several hosts: set $MASTER_ADDR to the address of rank 0's")
    launcher_serves_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Launch(
        rank=rank,
        size=size,
        local_rank=number(local_rank_name, rank),
        local_size=local_size,
        master_host=environment.get("MASTER_ADDR", "127.0.0.1"),
        master_port=number("MASTER_PORT", 29500),
        attempt=environment.get("TORCHELASTIC_RESTART_COUNT", "0") if launcher_serves_store else None,
    )

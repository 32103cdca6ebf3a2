"""What a worker knows of itself before it has a model."""

from dataclasses import dataclass

from tailrace_executor.engine import Launch
from tailrace_rpc.auth.keys import Key


@dataclass
class Identity:
    key: Key
    trusted_network: bool = False  # Set by `serve --trusted-network`: unencrypted traffic may leave this host.
    launch: Launch | None = None  # Set where torchrun, mpirun or srun started the ranks.
    # The gRPC server's address, and whether it serves TLS. Both are filled in when it starts to listen.
    address: str = ""
    tls: bool = False

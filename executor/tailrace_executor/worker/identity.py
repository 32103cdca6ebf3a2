"""What a worker knows of itself before it has a model."""

from dataclasses import dataclass

from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_rpc.auth.keys import Key


@dataclass
class Site:
    key: Key
    trusted_network: bool = False
    launch: Launch | None = None
    address: str = ""  # These two are known once it listens.
    tls: bool = False

"""This host's addresses, and private torch.distributed groups on them."""

import socket
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import Store


def interface_of(host: str) -> str:
    """The network interface that has an address or name of this host. Raises ValueError for any other."""
    import psutil

    try:
        wanted = {info[4][0] for info in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{host!r} is no address, and no name that resolves ({error})") from None
    for name, addresses in psutil.net_if_addrs().items():
        if wanted & {each.address for each in addresses}:
            return name
    raise ValueError(f"{host!r} is not an address of this host")


def address_towards(host: str) -> str:
    """The address from which this host would reach another. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def gloo_group(store: "Store", rank: int, size: int, host: str, timeout: float) -> Any:
    """Connects to the other ranks. It listens only on `host`, and leaves torch's default process group alone."""
    import torch.distributed

    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout, options._threads = timedelta(seconds=timeout), 1
    return gloo(store, rank, size, options)

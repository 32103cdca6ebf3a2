"""Passing the arena's descriptor over an abstract Unix socket.

Anyone on the host can connect to such a socket, so each side proves that it has the attachment's key.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import AsyncIterator

_SECONDS = 10.0


def _proof(key: bytes, role: bytes) -> bytes:
    return hmac.digest(key, role, "sha256")


@contextlib.asynccontextmanager
async def offer_descriptor(descriptor: int, key: bytes) -> AsyncIterator[str]:
    """Hands the descriptor to whoever has the key, while the context lasts. Yields the socket's name."""
    is_open = True

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            proof = await asyncio.wait_for(reader.readexactly(32), _SECONDS)
            if is_open and hmac.compare_digest(proof, _proof(key, b"reader")):
                with writer.get_extra_info("socket").dup() as connection:
                    socket.send_fds(connection, [_proof(key, b"writer")], [descriptor])

    name = f"tailrace-{secrets.token_hex(16)}"
    server = await asyncio.start_unix_server(serve, "\0" + name)
    try:
        yield name
    finally:
        is_open = False  # The descriptor may be closed after this, and its number reused for another file.
        server.close()


def take_descriptor(name: str, key: bytes) -> int | None:
    """Fetches the descriptor that `offer_descriptor` serves. Returns None if the socket is not on this host."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SECONDS)
        try:
            connection.connect("\0" + name)
        except ConnectionRefusedError:
            return None
        connection.sendall(_proof(key, b"reader"))
        proof, descriptors, flags, _ = socket.recv_fds(connection, 32, 1)
    if descriptors and hmac.compare_digest(proof, _proof(key, b"writer")):
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]
    for descriptor in descriptors:
        os.close(descriptor)
    if flags & socket.MSG_CTRUNC:
        raise OSError("no file descriptor is left for the shared-memory arena (see `ulimit -n`)")
    raise PermissionError("the worker did not hand over its shared-memory arena")

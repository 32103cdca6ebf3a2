"""How much memory the process has and may still take. A cgroup kills rather than raises, so ask first."""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken before the host, or any cgroup above this process, runs out."""
    meminfo = root / "proc/meminfo"
    room = _field(meminfo, "MemAvailable:") * 1024
    if _commits_strictly(root):  # With strict overcommit, touching a shared page past the limit is a SIGBUS.
        room = min(room, 1024 * (_field(meminfo, "CommitLimit:") - _field(meminfo, "Committed_AS:")))
    for limit, usage, cache in _cgroup_limits(root):
        most = limit.read_text().strip()
        if most != "max" and int(most) < 1 << 62:  # "No limit" is "max" in cgroup v2, and a huge number in v1.
            # Usage includes file cache, which the kernel drops before it kills.
            stat = limit.with_name("memory.stat")
            droppable = _field(stat, f"{cache}inactive_file") + _field(stat, f"{cache}active_file")
            room = min(room, int(most) - int(usage.read_text()) + droppable)
    return max(room, 0)


def resident_memory() -> int:
    return int(os.pread(_statm(), 64, 0).split()[1]) * mmap.PAGESIZE


@functools.cache
def _statm() -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


@functools.cache
def _commits_strictly(root: Path) -> bool:
    setting = root / "proc/sys/vm/overcommit_memory"
    return setting.exists() and setting.read_text().strip() == "2"


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1]) if name in words else 0


@functools.cache
def _cgroup_limits(root: Path) -> list[tuple[Path, Path, str]]:
    """For each cgroup with a memory limit: its limit file, its usage file, and the prefix in its stats."""
    found = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2.
            mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit, usage, prefix = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
            if (folder / limit).exists():
                found.append((folder / limit, folder / usage, prefix))
    return found


def release_free_memory() -> None:
    """Gives back to the system what glibc's allocator holds on to after many large blocks are freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Pauses the garbage collector, then exempts all objects that exist from later collections.

    Loading torch and transformers makes half a million objects, which every full collection would walk again.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()

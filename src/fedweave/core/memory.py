"""Refusing work that cannot fit in memory, before the system kills it."""

from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def memory_limit() -> int:
    """The machine's memory, or the limit of the container or cluster job that this process runs in."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            own = Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            files = (_GROUPS / controllers / group / name for group in (own, *own.parents))
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


def spare_memory() -> int:
    return memory_limit() - psutil.Process().memory_info().rss


def require_memory(size: float, what: str = "the data", advice: str = "") -> None:
    """`size` is in bytes, beyond what the process already holds."""
    if size > 1 << 24 and size > (spare := spare_memory()):  # asking the system costs more than a small array
        raise ValueError(f"{what} needs {gigabytes(size)} of memory, and this machine has {gigabytes(spare)}{advice}")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"

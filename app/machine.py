"""What this process may use: the machine, within its cgroups and its resource limits."""

import ctypes
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from app.errors import SetupError, in_units

_PROC = Path("/proc/self")
_OPEN_FILES = 1 << 16
# The address space that a worker's libraries and compiler take, and the least that is worth having.
_LIBRARIES, _LEAST_ROOM = 768 << 20, 64 << 20
# A thread's stack, and the buffer that BLAS maps for it.
_THREAD = 40 << 20
_M_ARENA_MAX = -8


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of our cgroup, v1 or v2, and of those above it, whose limits bind it too."""
    try:
        lines, mounts = (os.fsdecode((proc / f).read_bytes()) for f in ("cgroup", "mountinfo"))
    except OSError:
        return
    # The one hierarchy of v2 names no controller.
    own = {
        name: Path(path)
        for _, names, path in (line.split(":", 2) for line in lines.splitlines())
        for name in names.split(",")
    }
    for mount in mounts.splitlines():
        place, _, system = mount.partition(" - ")
        kind, _, options = system.split(" ")[:3]
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            # A container's mount starts at its own cgroup, which is then the `root`.
            root, top = (Path(_unescaped(field)) for field in place.split(" ")[3:5])
            path = own.get("" if kind == "cgroup2" else controller, root)
            inside = path.is_relative_to(root) and ".." not in path.parts
            below = path.relative_to(root) if inside else Path()
            yield from (top / each for each in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def memory(proc: Path = _PROC) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", proc):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        words = [_text(folder / name).strip() for name in names]
        # In v1 this also covers the cgroups above, which a container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"))
        limits += [int(word) for word in words if word.isdecimal()]
    return min(limits)


def cores(proc: Path = _PROC) -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [usable or 1]
    for folder in _cgroups("cpu", proc):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(_text(folder / name) for name in names).split():
            # With no limit, the quota is "max" or -1.
            case [quota, period] if quota.isdecimal():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _address_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def address_space() -> int | None:
    """What `ulimit -v` leaves a process for tensors. A quarter is set aside for its threads."""
    limit = _address_limit()
    return None if limit is None else max(limit - _LIBRARIES, _LEAST_ROOM) * 3 // 4


def threads() -> int:
    """One for each core, if there is address space for so many."""
    room = address_space()
    return cores() if room is None else min(cores(), 1 + room // 3 // _THREAD)


def open_files() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _OPEN_FILES if limit == resource.RLIM_INFINITY else limit


def make_room() -> None:
    """For the server and its workers. It must come before NumPy and Arrow are imported."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(open_files(), wanted), hard))

    if (limit := _address_limit()) is None:
        return
    if limit < (least := _LIBRARIES + _LEAST_ROOM):
        raise SetupError(
            f"ulimit -v allows {in_units(limit)} of address space, but the server needs "
            f"{in_units(least)} or more"
        )
    # Otherwise Arrow reserves 1 GiB, glibc 64 MiB for each thread, and BLAS a buffer for each core.
    os.environ.update(
        ARROW_DEFAULT_MEMORY_POOL="system", MALLOC_ARENA_MAX="1", OPENBLAS_NUM_THREADS="1"
    )
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)

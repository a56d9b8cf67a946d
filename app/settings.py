"""What an operator can set, and the defaults that follow from the machine."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

GIB = 1 << 30
_MOST_DEFAULT_WORKERS = 8


def _cgroup(*files: str) -> list[int]:
    """The numbers in the first of these cgroup files that sets a limit."""
    for name in files:
        try:
            return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
        except (OSError, ValueError):
            continue
    return []


def machine_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_cgroup("memory.max", "memory/memory.limit_in_bytes")])


def machine_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup("cpu.max")
    return min(cores or 1, math.ceil(quota[0] / quota[1])) if quota else cores or 1


def default_state_dir() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "gradwire"
    )


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 4 * GIB
    max_call_bytes: int = field(default_factory=lambda: machine_memory() // 3)
    max_work_bytes: int = field(default_factory=lambda: machine_memory() // 2)
    max_buffer_bytes: int = field(default_factory=lambda: machine_memory() // 2)
    max_kept_bytes: int = field(default_factory=lambda: machine_memory() // 4)
    max_queue: int = 256
    max_connections: int = 4096
    default_timeout: int = 600
    stall_timeout: int = 30
    job_retention: int = 7 * 86400
    # Those of a user for whom no admin has set any. None: a share of the server's.
    user_max_calls: int | None = None
    user_max_jobs: int | None = None
    user_max_buffer_bytes: int | None = None
    user_max_kept_bytes: int | None = None
    user_max_storage_bytes: int | None = None

    def __post_init__(self) -> None:
        # Any one call that is within its own limits must fit.
        one_call = self.max_body_bytes + self.max_call_bytes
        object.__setattr__(self, "max_buffer_bytes", max(self.max_buffer_bytes, one_call))


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    state_dir: Path = field(default_factory=default_state_dir)
    # At least two, so that one long call does not hold up all others.
    workers: int = field(
        default_factory=lambda: min(max(machine_cores(), 2), _MOST_DEFAULT_WORKERS)
    )
    threads: int = field(default_factory=machine_cores)
    # The address of a Ray cluster's head, whose nodes then do the work.
    ray: str | None = None
    drain_timeout: int = 30
    tls_cert: Path | None = None
    tls_key: Path | None = None
    limits: Limits = field(default_factory=Limits)

"""What an operator can set, and the defaults that follow from the machine."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from app import machine
from app.errors import SetupError

GIB = 1 << 30
_MOST_DEFAULT_WORKERS, _MOST_DEFAULT_SPARES = 8, 4
# What the front process and two workers take while they are idle.
_IDLE_BYTES = GIB // 2
# The descriptors of the front process itself, and those for each of its workers.
_OWN_FILES, _FILES_FOR_A_WORKER = 32, 8


def _memory() -> int:
    """What there is for tensors."""
    total = machine.memory()
    return min(max(total - _IDLE_BYTES, total // 4), machine.address_space() or total)


def _workers() -> int:
    """At least two, so that one long call does not hold up all others."""
    return max(min(machine.cores(), machine.memory() // GIB, _MOST_DEFAULT_WORKERS), 2)


def _spare_workers() -> int:
    return max(min(machine.memory() // (2 * GIB), _MOST_DEFAULT_SPARES), 1)


def default_state_dir() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "gradwire"
    )


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = field(default_factory=lambda: min(4 * GIB, _memory() // 4))
    max_call_bytes: int = field(default_factory=lambda: _memory() // 3)
    max_work_bytes: int = field(default_factory=lambda: _memory() // 2)
    max_buffer_bytes: int = field(default_factory=lambda: _memory() // 2)
    max_kept_bytes: int = field(default_factory=lambda: _memory() // 4)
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
    workers: int = field(default_factory=_workers)
    # The most that are started beside those, for users who have no worker.
    spare_workers: int = field(default_factory=_spare_workers)
    threads: int = field(default_factory=machine.threads)
    # The address of a Ray cluster's head, whose nodes then do the work.
    ray: str | None = None
    drain_timeout: int = 30
    stop_with_stdin: str = "off"
    tls_cert: Path | None = None
    tls_key: Path | None = None
    limits: Limits = field(default_factory=Limits)

    def attainable_limits(self) -> Limits:
        """The limits, lowered to what `ulimit -n` and `ulimit -v` let the server keep to."""
        files, own = machine.open_files(), _OWN_FILES + _FILES_FOR_A_WORKER * self.workers
        # The rest is for kept tensors, the buffers of calls, and connections that are refused.
        most = {"max_connections": (files - own) // 4}
        if most["max_connections"] < 1:
            raise SetupError(
                f"ulimit -n allows {files} open files, but with {self.workers} workers the server "
                f"needs {own + 4} or more"
            )
        if (room := machine.address_space()) is not None:
            body, call = room // 3, room // 2
            most |= {"max_body_bytes": body, "max_call_bytes": call}
            most["max_buffer_bytes"] = body + call
        return replace(self.limits, **{n: min(v, getattr(self.limits, n)) for n, v in most.items()})

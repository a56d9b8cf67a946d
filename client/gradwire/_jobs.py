"""Handles of jobs."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from gradwire._calls import by_item
from gradwire._errors import DeadlineExceeded, Error, from_problem
from gradwire._transport import Request, Transport, read_json, segment
from gradwire._wire import fetch_tensors

_POLL_SECONDS, _POLL_SECONDS_FOR_PROGRESS = 30.0, 0.25


@dataclass(frozen=True)
class JobStatus:
    """A job as it was when the server was asked. It is `done` if any item succeeded."""

    id: str
    owner: str
    name: str
    state: Literal["queued", "running", "done", "failed", "cancelled"]
    items: int
    # Those that succeeded or failed.
    finished: int
    failed: int
    errors: dict[int, Error]
    # What holds it up, such as a full disk.
    waiting_for: Error | None
    bytes: int
    created: datetime
    expires: datetime | None

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def status_from(job: Mapping[str, Any]) -> JobStatus:
    as_they_are = ("id", "owner", "name", "state", "items", "finished", "failed", "bytes")
    return JobStatus(
        **{name: job[name] for name in as_they_are},
        errors={int(item): from_problem(problem) for item, problem in job["errors"].items()},
        waiting_for=job["waiting_for"] and from_problem(job["waiting_for"]),
        created=datetime.fromisoformat(job["created"]),
        expires=job["expires"] and datetime.fromisoformat(job["expires"]),
    )


def job_path(job_id: str) -> str:
    return f"/v1/jobs/{segment(job_id)}"


class Job:
    """Work that the server does, and remembers, whether or not the client stays."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport, self._path, self.id = transport, job_path(id), id

    def status(self) -> JobStatus:
        return status_from(self._transport.json("GET", self._path))

    def wait(
        self, timeout: float | None = None, progress: Callable[[JobStatus], object] | None = None
    ) -> JobStatus:
        """Until it ends, however it does. `progress` is told the status a few times a second."""
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        poll = _POLL_SECONDS if progress is None else _POLL_SECONDS_FOR_PROGRESS
        status = None
        while True:
            asked_at = time.monotonic()
            seconds = max(min(poll, end - asked_at), 0)
            query, again = {"wait": f"{seconds:.3f}"}, status is not None
            request = Request("GET", self._path, query, repeatable=True, follows_a_reply=again)
            status = status_from(self._transport.send(request, read_json))
            if progress is not None:
                progress(status)
            if status.ended:
                return status
            if time.monotonic() >= end:
                detail = f"job {self.id} is still {status.state} after {timeout:g} s"
                raise DeadlineExceeded(detail, "deadline_exceeded", None, "timeout")
            # A draining server answers at once.
            time.sleep(max(asked_at + min(seconds, 1) - time.monotonic(), 0))

    def result(self, timeout: float | None = None, *, partial: bool = False) -> Any:
        """Wait, and give a dict of results, or for a batch a list of them.

        Raises the first item's error if any failed, or if the job was cancelled. With `partial`
        it gives a list in which such items are None.
        """
        status = self.wait(timeout)
        if status.errors and not partial:
            raise status.errors[min(status.errors)]
        if status.finished < status.items and not partial:
            detail = f"job {self.id} was cancelled after {status.finished} of {status.items} items"
            raise Error(f"{detail}; result(partial=True) gives those", "cancelled")
        if status.finished <= status.failed:
            return [None] * status.items
        request = Request("GET", f"{self._path}/result", repeatable=True)
        items = by_item(fetch_tensors(self._transport, request))
        if "" in items:
            return [items[""]] if partial else items[""]
        # Another client may have numbered its items with gaps.
        numbers = [str(number) for number in range(status.items)]
        return [items.get(n) for n in (numbers if items.keys() <= set(numbers) else items)]

    def cancel(self) -> JobStatus:
        """Stop it, and keep the items that have finished."""
        request = Request("POST", f"{self._path}/cancel", repeatable=True)
        return status_from(self._transport.send(request, read_json))

    def delete(self) -> None:
        """Stop it, and remove it with its results."""
        self._transport.json("DELETE", self._path)

    def __repr__(self) -> str:
        return f"<gradwire.Job {self.id}>"

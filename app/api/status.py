"""The queries and replies of the status routes. The gauges are drawn from `Status` too."""

from typing import Literal

from pydantic import BaseModel, Field

from app.schemas.query import Strict
from app.schemas.stored import JobDescription, UserUsage

JobFilter = Literal["all", "unfinished", "failures", "succeeded", "cancelled"]
Kind = Literal["tensor", "kept", "job", "program"]


class _Rows(Strict):
    offset: int = Field(0, ge=0, description="Skip so many rows of the list.")
    limit: int = Field(48, ge=0, le=200, description="The most rows to list.")


class StatusQuery(_Rows):
    jobs: JobFilter = Field(
        "all",
        description="Which jobs to list. `failures` are those with a failed item, in any state, "
        "and `succeeded` those that are done with none.",
    )
    owner: str | None = Field(None, description="List only this user's jobs.")


class StorageQuery(_Rows):
    owner: str | None = Field(None, description="Whose. By default your own.")
    prefix: str = Field("", description="Only what has a name or a job id that begins with this.")


class DeviceStatus(BaseModel):
    name: str
    model: str | None = Field(description="As its maker calls it.")
    workers: int
    live: int
    busy: int
    restarts: int
    queued: int = Field(description="Calls and chunks of items that wait for a worker.")


class Fill(BaseModel):
    used: int
    limit: int | None


class MemoryStatus(BaseModel):
    buffers: Fill = Field(description="Bytes of bodies and replies in flight.")
    kept: Fill = Field(description="Bytes of what `keep` has made.")
    stored: Fill = Field(description="Bytes of tensors, programs and jobs on disk.")


class Moment(BaseModel):
    calls: int = Field(description="That ended in this time.")
    failed: int = Field(description="Of those, refused, failed or given up by the client.")
    bytes_in: int
    bytes_out: int
    median_seconds: float | None = Field(description="Of the calls that succeeded.")
    p95_seconds: float | None


class Chart(BaseModel):
    step_seconds: int
    steps: list[Moment] = Field(description="The oldest first.")
    recent: Moment = Field(description="All of `steps`, and the step that is not over yet.")
    total: Moment = Field(description="Since the server started.")


class Status(BaseModel):
    version: str
    state: str = Field(description="`ready`, `starting` or `draining`.")
    uptime_seconds: int
    user: str = Field(description="Who asks; empty on a server with no keys.")
    admin: bool = Field(description="If not, all that follows `devices` is the user's own.")
    devices: list[DeviceStatus]
    memory: MemoryStatus
    disk: Fill | None = Field(description="The state folder's whole disk. For admins only.")
    users: list[UserUsage]
    job_counts: dict[str, int] = Field(description="By state.")
    jobs_with_failures: int = Field(description="Those with a failed item, in any state.")
    jobs: list[JobDescription] = Field(description="The oldest unfinished, then the last ended.")
    jobs_matching: int = Field(description="The length of that list before `offset` and `limit`.")
    history: Chart


class StoredItem(BaseModel):
    kind: Kind = Field(description="A `tensor` is on disk, and a `kept` one in memory.")
    name: str = Field(description="Of a job, its id.")
    detail: str = Field(description="A tensor's dtype and shape, or a job's op or program.")
    bytes: int


class Total(BaseModel):
    count: int
    bytes: int


class Storage(BaseModel):
    totals: dict[Kind, Total]
    items: list[StoredItem] = Field(description="The largest first, without others' programs.")
    matching: int = Field(description="The length of that list before `offset` and `limit`.")

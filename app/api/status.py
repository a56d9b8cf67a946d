"""The reply of `GET /v1/status`, from which the status page and the gauges are both drawn."""

from pydantic import BaseModel, Field

from app.schemas.stored import JobDescription, UserUsage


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
    calls: int = Field(description="That ended in this step.")
    failed: int = Field(description="Of those, refused, failed or given up by the client.")
    bytes_in: int
    bytes_out: int
    median_seconds: float | None = Field(description="Of the calls that succeeded.")
    p95_seconds: float | None


class Chart(BaseModel):
    step_seconds: int
    steps: list[Moment] = Field(description="The oldest first.")


class Status(BaseModel):
    version: str
    state: str = Field(description="`ready`, `starting` or `draining`.")
    uptime_seconds: int
    user: str = Field(description="Who asks; empty on a server with no keys.")
    admin: bool = Field(description="If not, all that follows `devices` is the user's own.")
    devices: list[DeviceStatus]
    memory: MemoryStatus
    users: list[UserUsage]
    job_counts: dict[str, int] = Field(description="By state.")
    jobs: list[JobDescription] = Field(description="The oldest unfinished, then the last ended.")
    history: Chart

"""What is asked and said about resident tensors, programs, jobs and users."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from app.formats.reply import Format
from app.schemas.descriptions import ProblemDescription, UserLimitsDescription
from app.schemas.query import Columns, Seconds, Strict

MAX_WAIT = 300

_Count = Annotated[int, Field(ge=0, le=1 << 53, strict=True)]


class PutQuery(Strict):
    share: bool = Field(False, description="Let other users read it as `owner/name`.")
    ttl: Seconds | None = Field(None, description="Remove it once unused for this many seconds.")
    columns: Columns | None = Field(None, description="Take these members, as in `x:features`.")


class PostQuery(PutQuery):
    prefix: str = Field("", description="Goes before each tensor's name.")


class ShareQuery(Strict):
    share: bool = Field(False, description="Let other users read and call it as `owner/name`.")


class FetchQuery(Strict):
    format: Format | None = Field(None, description="By default that of `Accept`.")


class PersistQuery(Strict):
    copy_name: str | None = Field(None, alias="as", description="Make a durable copy of this name.")
    share: bool | None = Field(
        None, description="By default a copy is private, and a tensor stays as it is."
    )


class PersistGroupQuery(PersistQuery):
    prefix: str = Field(description="The group: all whose names begin with this.")
    copy_name: str | None = Field(
        None, alias="as", description="Make durable copies, with this in place of the prefix."
    )


class DeleteGroupQuery(Strict):
    prefix: str = Field(description="Remove all whose names begin with this. It may not be empty.")


class ListQuery(Strict):
    owner: str | None = Field(None, description="Whose, or `*` for all. By default your own.")
    limit: int | None = Field(None, ge=1, description="The most entries to give. By default all.")
    after: str | None = Field(None, description="The `next` of the page before.")


class TensorListQuery(ListQuery):
    prefix: str = Field("", description="Only those whose names begin with this.")
    name: str | None = Field(
        None, description="Only this one, or the error that using it would give."
    )
    complete: bool = Field(
        False, description="Give a 410 if one of them is lost or damaged, and do not leave it out."
    )


class WaitQuery(Strict):
    wait: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description=f"Wait for the job's end for up to this many seconds, {MAX_WAIT} at most.",
    )


class StopQuery(Strict):
    jobs: bool = Field(True, description="Cancel the user's jobs too.")


class ResidentDescription(BaseModel):
    name: str = Field(description="As `use` takes it: another user's is `owner/name`.")
    owner: str
    dtype: str
    shape: list[NonNegativeInt]
    bytes: int
    durable: bool
    shared: bool
    device: str = Field(description="`cpu`, or the GPU that computed it.")
    ttl: float | None


class ResidentList(BaseModel):
    tensors: list[ResidentDescription]


class _Page(BaseModel):
    next: str | None = Field(
        None, description="Only if `limit` has cut the list short. Pass it as `after` for the rest."
    )


class ResidentPage(ResidentList, _Page):
    pass


class ProgramSummary(BaseModel):
    name: str
    inputs: list[str]
    outputs: list[str]
    variables: list[str] = Field(description="Query parameters, needed if they have no default.")
    shared: bool = Field(description="Whether other users may read and call it as `owner/name`.")


class ProgramList(_Page):
    programs: list[ProgramSummary]


class JobDescription(BaseModel):
    id: str
    owner: str
    name: str = Field(description="The op or the program.")
    state: Literal["queued", "running", "done", "failed", "cancelled"] = Field(
        description="`done` if any item succeeded, and `failed` if none did."
    )
    items: int
    finished: int = Field(description="Items that succeeded or failed.")
    failed: int
    errors: dict[str, ProblemDescription] = Field(description="By item; in a list, the first few.")
    waiting_for: ProblemDescription | None = Field(description="What holds it up, as a full disk.")
    bytes: int = Field(description="What it takes of its owner's storage.")
    created: datetime
    expires: datetime | None = Field(description="Known once it has ended.")


class JobList(_Page):
    jobs: list[JobDescription]


class UserUsage(BaseModel):
    name: str
    admin: bool
    compute_seconds: float = Field(description="Since the server started.")
    calls: int = Field(description="In flight.")
    queued: int = Field(description="Calls and chunks of items that wait for a worker.")
    running: int
    jobs: int = Field(description="Unfinished.")
    buffer_bytes: int
    kept_bytes: int
    storage_bytes: int
    limits: UserLimitsDescription


class Usage(BaseModel):
    users: list[UserUsage]


class LimitChanges(Strict):
    """One that is left out stays, and `null` brings back the default."""

    max_calls: _Count | None = None
    max_jobs: _Count | None = None
    max_buffer_bytes: _Count | None = None
    max_kept_bytes: _Count | None = None
    max_storage_bytes: _Count | None = None


class Stopped(BaseModel):
    calls: int
    jobs: int

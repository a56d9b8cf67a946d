"""One job, as the server holds it in memory."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from app.calls.options import CallOptions
from app.errors import Problem
from app.formats.reply import Format, FormatPreference
from app.ops import find_op
from app.service.parsing import Parser
from app.service.threads import in_thread
from app.store.jobs import JobRow, Progress

State = Literal["queued", "running", "done", "failed", "cancelled"]


# More are read from the database when they are asked for.
ERRORS_IN_MEMORY = 10


class JobHeader(NamedTuple):
    """What is needed of a job's request after its end too."""

    # The op's or the program's.
    name: str
    format: str | None
    accepted: str | None
    body_format: str
    # Also in the request, which is not read while the job waits for its turn.
    timeout: float | None = None

    @property
    def preference(self) -> FormatPreference:
        return FormatPreference(
            *(Format(each) if each else None for each in (self.format, self.accepted))
        )


class JobRequest(NamedTuple):
    """It is stored as the caller put it, which every later release still reads."""

    program: str | None
    query: Mapping[str, str]
    # As chosen when the job was made, so that a resumed job gives the same bits.
    device: str

    async def options(self, owner: str, name: str, parser: Parser) -> CallOptions:
        text = self.program
        callee = find_op(name) if text is None else await parser.stored(owner, name, text)
        return await in_thread(lambda: CallOptions.of(callee, self.query, None).on(self.device))


@dataclass(eq=False)
class Job:
    row: JobRow
    # Items that succeeded or failed.
    finished: int = 0
    failed: int = 0
    results_end: int = 0
    # The first few.
    errors: dict[str, Problem] = field(default_factory=dict)
    # It was made before this start, so its inputs have to be verified.
    resumed: bool = False
    # Why it cannot go on just now, such as a full disk.
    obstacle: Problem | None = None
    runner: "asyncio.Task[None] | None" = None
    # Around each change of it on disk.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def take(self, progress: Progress) -> None:
        self.finished, self.failed = progress.finished, progress.failed
        self.errors = progress.errors

    @property
    def outcome(self) -> State:
        return "done" if self.finished > self.failed else "failed"

    @cached_property
    def heading(self) -> JobHeader:
        return JobHeader(**json.loads(self.row.heading))

    @property
    def bytes_held(self) -> int:
        return self.results_end + (self.row.input_bytes if self.row.ended is None else 0)

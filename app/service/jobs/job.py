"""One job, as the server holds it in memory."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from app.errors import Problem
from app.formats.reply import Format, Wish
from app.ops import find_op
from app.ops.record import Op
from app.schemas.calls import Callee, Order
from app.service.programs import parsed
from app.store.jobs import JobRow

State = Literal["queued", "running", "done", "failed", "cancelled"]


class Request(NamedTuple):
    """It is stored as the caller put it, which every later release still reads."""

    # The op's or the program's.
    name: str
    program: str | None
    query: Mapping[str, str]
    accepted: str | None
    body_format: str
    # As chosen when the job was made, so that a resumed job gives the same bits.
    device: str

    @classmethod
    def of(
        cls, callee: Callee, query: Mapping[str, str], wish: Wish, body: Format, device: str
    ) -> "Request":
        program = None if isinstance(callee, Op) else callee.text
        return cls(callee.name, program, query, wish.accepted, body, device)

    def as_json(self) -> str:
        return json.dumps(self._asdict())

    def order(self) -> Order:
        callee = find_op(self.name) if self.program is None else parsed(self.name, self.program)
        return Order.of(callee, self.query, None)._replace(device=self.device)

    @property
    def wish(self) -> Wish:
        named, accepted = (
            each and Format(each) for each in (self.query.get("format"), self.accepted)
        )
        return Wish(named or None, accepted or None)


@dataclass(eq=False)
class Job:
    row: JobRow
    # Items that succeeded or failed.
    finished: int = 0
    results_end: int = 0
    errors: dict[str, Problem] = field(default_factory=dict)
    # Why it cannot go on just now, such as a full disk.
    obstacle: Problem | None = None
    runner: "asyncio.Task[None] | None" = None
    # Around each change of it on disk.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @cached_property
    def request(self) -> Request:
        return Request(**json.loads(self.row.request))

    @property
    def bytes_held(self) -> int:
        return self.results_end + (self.row.input_bytes if self.row.ended is None else 0)

"""Stored jobs: a row each, a row for each finished item, and a folder (`job_files`)."""

import itertools
import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import Code, Problem
from app.pool.placement import TensorHandle
from app.store import files, job_files
from app.store.checksums import Stored
from app.store.job_files import RESULTS, ItemResults
from app.store.state import State, Statement

_ID_BYTES = 12
_IN_ORDER = "ORDER BY length(item), item"


@dataclass
class JobRow:
    id: str
    owner: str
    # The digest of the key that made it.
    key: str
    idempotency_key: str | None
    # JSON: the op's or the program's name, and the formats.
    heading: str
    items: int
    input_bytes: int
    created: float
    state: str
    ended: float | None = None
    manifest_checksum: int | None = None


_COLUMNS = ", ".join(each.name for each in fields(JobRow))


class Progress(NamedTuple):
    finished: int
    failed: int
    results_end: int
    # The first few.
    errors: dict[str, Problem]


class JobStore:
    """The methods that are not async wait for the disk, and are for a thread."""

    def __init__(self, state: State) -> None:
        self._state, self._cleanup = state, state.cleanup

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(_ID_BYTES)

    def folder_of(self, job: str) -> Path:
        return self._state.jobs_folder / job

    async def load(self, most_errors: int) -> list[tuple[JobRow, Progress]]:
        """Also deals with what a crash left, and with items that the files lack."""
        state = self._state
        found = await state.rows(f"SELECT {_COLUMNS} FROM jobs ORDER BY rowid")
        rows = [JobRow(*row) for row in found]
        self._cleanup.tidy(state.jobs_folder, {row.id for row in rows})
        counted = (
            "SELECT job, count(*), count(problem), max(results_end) FROM job_items GROUP BY job"
        )
        counts = {job: rest for job, *rest in await state.rows(counted)}
        loaded = []
        for row in rows:
            finished, failed, results_end = counts.get(row.id, (0, 0, 0))
            progress = Progress(finished, failed, results_end, {})
            results = self.folder_of(row.id) / RESULTS
            size = results.stat().st_size if results.exists() else -1
            ended_early = row.state in ("done", "failed") and finished < row.items
            if ended_early:
                detail = "the job ended without this item, as its inputs were missing"
                await self.fail_the_rest(row, Problem(Code.TENSOR_LOST, detail))
            if failed or ended_early or size < results_end:
                await self._reconcile(row, size)
                progress = await self.progress(row.id, most_errors)
            if row.ended is not None:
                self.remove_inputs(row.id)
            loaded.append((row, progress))
        return loaded

    async def _reconcile(self, row: JobRow, size: int) -> None:
        """Looks at the results past the file's end, and at lost ones, which may be back."""
        query = "SELECT item, results, problem FROM job_items WHERE job = ? AND results IS NOT NULL"
        query += " AND (results_end > ? OR problem IS NOT NULL)"
        doubtful = await self._state.rows(query, row.id, size)
        lost = job_files.lost_results(self.folder_of(row.id), [each[:2] for each in doubtful])
        if row.ended is None:
            # They are computed again. Or later results would turn the gap into zeros.
            delete = "DELETE FROM job_items WHERE job = ? AND item = ?"
            await self._state.change([(delete, (row.id, item)) for item in lost], frees=True)
        else:
            changed = [item for item, _, problem in doubtful if bool(problem) != (item in lost)]
            await self.set_problems(row.id, {item: lost.get(item) for item in changed})

    async def set_problems(self, job: str, problems: Mapping[str, Problem | None]) -> None:
        """Of items that had succeeded. The places of their results stay on record."""
        update = "UPDATE job_items SET problem = ? WHERE job = ? AND item = ?"
        statements = [(update, (p and _text_of(p), job, item)) for item, p in problems.items()]
        await self._state.change(statements, frees=True)

    async def fail_the_rest(self, row: JobRow, problem: Problem) -> None:
        """Each item that has not finished. It needs none of the job's files."""
        finished = await self.finished_items(row.id)
        ((names,),) = await self._state.rows("SELECT item_names FROM jobs WHERE id = ?", row.id)
        items: Iterable[str]
        if names is not None:
            items = json.loads(names)
        elif row.items == 1 and not finished:
            items = [""]
        else:
            # Format 2 had the items' numbers only among the inputs.
            items = map(str, itertools.count())
            detail = f"{problem}; its number was lost too, so it has the lowest one that is free"
            problem = Problem(problem.code, detail, problem.field)
        rest = itertools.islice((i for i in items if i not in finished), row.items - len(finished))
        await self._state.change((_item_row(row.id, i, problem, 0) for i in rest), frees=True)

    async def progress(self, job: str, most_errors: int) -> Progress:
        query = "SELECT count(*), count(problem), max(results_end) FROM job_items WHERE job = ?"
        ((finished, failed, results_end),) = await self._state.rows(query, job)
        return Progress(finished, failed, results_end or 0, await self.errors(job, most_errors))

    async def errors(self, job: str, most: int = -1) -> dict[str, Problem]:
        query = "SELECT item, problem FROM job_items WHERE job = ? AND problem IS NOT NULL"
        rows = await self._by_item("problem", f"{query} {_IN_ORDER} LIMIT ?", job, most)
        parsed = {item: json.loads(problem) for item, problem in rows}
        return {item: Problem(Code(code), *rest) for item, (code, *rest) in parsed.items()}

    def write_inputs(
        self,
        row: JobRow,
        request: Mapping[str, Any],
        tensors: Mapping[str, TensorHandle],
        durable: Mapping[str, Stored],
    ) -> None:
        """Sets the row's checksum. After a failure, the caller removes the folder."""
        self._cleanup.mark(folder := self.folder_of(row.id))
        row.manifest_checksum = job_files.write_inputs(folder, request, tensors, durable)

    def write_results(self, job: str, offset: int, data: memoryview) -> None:
        files.write_at(self.folder_of(job) / RESULTS, offset, [data])

    def remove_inputs(self, job: str) -> None:
        for path in files.inside(self.folder_of(job)):
            if path.name != RESULTS:
                self._cleanup.remove(path)

    def remove_folder(self, job: str) -> None:
        self._cleanup.remove(self.folder_of(job))

    async def add(self, row: JobRow, items: list[str]) -> None:
        values = (*astuple(row), json.dumps(items))
        insert = (
            f"INSERT INTO jobs ({_COLUMNS}, item_names) VALUES ({', '.join('?' * len(values))})"
        )
        await self._state.change([(insert, values)])
        self._cleanup.unmark(self.folder_of(row.id))

    async def finish_items(
        self, job: str, outcomes: Mapping[str, ItemResults | Problem], results_end: int
    ) -> None:
        await self._state.change(
            _item_row(job, item, outcome, results_end) for item, outcome in outcomes.items()
        )

    async def finished_items(self, job: str) -> set[str]:
        rows = await self._by_item("NULL", "SELECT item FROM job_items WHERE job = ?", job)
        return {item for item, _ in rows}

    async def stored_results(self, job: str) -> list[tuple[str, str]]:
        query = "SELECT item, results FROM job_items WHERE job = ? AND problem IS NULL"
        return await self._by_item("results", query, job)

    async def _by_item(self, column: str, query: str, *values: object) -> list[tuple[str, str]]:
        """In order. They come as one row, since each row has to win the GIL back from the loop."""
        joined = f"SELECT json_group_object(item, {column}) FROM ({query})"
        ((text,),) = await self._state.rows(joined, *values)
        return sorted(json.loads(text).items(), key=lambda row: (len(row[0]), row[0]))

    async def deaths(self, job: str) -> Counter[str]:
        """How many workers have died on each item."""
        query = "SELECT item, deaths FROM job_deaths WHERE job = ?"
        return Counter(dict(await self._state.rows(query, job)))

    async def set_deaths(self, job: str, item: str, deaths: int) -> None:
        insert = "INSERT OR REPLACE INTO job_deaths VALUES (?, ?, ?)"
        await self._state.change([(insert, (job, item, deaths))], frees=True)

    async def end(self, job: str, state: str, ended: float) -> None:
        update = "UPDATE jobs SET state = ?, ended = ?, item_names = NULL WHERE id = ?"
        forget = "DELETE FROM job_deaths WHERE job = ?"
        await self._state.change([(update, (state, ended, job)), (forget, (job,))], frees=True)

    async def delete(self, job: str) -> None:
        self._cleanup.mark(self.folder_of(job))
        tables = ("job_items WHERE job", "job_deaths WHERE job", "jobs WHERE id")
        await self._state.change([(f"DELETE FROM {t} = ?", (job,)) for t in tables], frees=True)

    async def hand_over(self, owner: str, heir: str) -> None:
        await self._state.change([("UPDATE jobs SET owner = ? WHERE owner = ?", (heir, owner))])


def _text_of(problem: Problem) -> str:
    return json.dumps([problem.code, problem.detail, problem.field])


def _item_row(job: str, item: str, outcome: ItemResults | Problem, end: int) -> Statement:
    if isinstance(outcome, Problem):
        results, problem = None, _text_of(outcome)
    else:
        results, problem = outcome.as_text(), None
    return "INSERT INTO job_items VALUES (?, ?, ?, ?, ?)", (job, item, results, end, problem)

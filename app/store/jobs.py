"""Stored jobs: a row each, a row for each finished item, and a folder.

The folder holds `manifest.json`, with the request and each input's place; `inputs`; a hard link to
each durable tensor that the job uses; and `results`, which only grows.
"""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from app.errors import Code, Problem
from app.formats.common import Piece, bytes_of
from app.memory import ALIGNMENT
from app.pool.placement import Part, Placed, arrays_of
from app.store import files
from app.store.state import State, Statement
from app.tensors import TensorSpec

_ID_BYTES = 12
_RESULTS = "results"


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


class Progress(NamedTuple):
    finished: int = 0
    failed: int = 0
    results_end: int = 0


class ItemResults(NamedTuple):
    # Each one's spec and its offset in `results`.
    tensors: dict[str, tuple[TensorSpec, int]]
    shares_rows: bool


class JobStore:
    """The methods that are not async wait for the disk, and are for a thread."""

    def __init__(self, state: State) -> None:
        self._state = state

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(_ID_BYTES)

    async def load(self, most_errors: int) -> list[tuple[JobRow, Progress, dict[str, Problem]]]:
        """Also clears away what a crash left."""
        state = self._state
        rows = [JobRow(*row) for row in await state.rows("SELECT * FROM jobs ORDER BY rowid")]
        counted = (
            "SELECT job, count(*), count(problem), max(results_end) FROM job_items GROUP BY job"
        )
        progress = {job: Progress(*rest) for job, *rest in await state.rows(counted)}
        errors = {
            job: await self.errors(job, most_errors) for job, p in progress.items() if p.failed
        }
        files.remove_others(state.jobs_folder, {row.id for row in rows}, "[0-9a-f]" * 2 * _ID_BYTES)
        for row in rows:
            if row.ended is not None and row.input_bytes:
                self.remove_inputs(row.id)
        return [(row, progress.get(row.id, Progress()), errors.get(row.id, {})) for row in rows]

    async def errors(self, job: str, most: int = -1) -> dict[str, Problem]:
        query = "SELECT item, problem FROM job_items WHERE job = ? AND problem IS NOT NULL"
        rows = await self._state.rows(f"{query} ORDER BY length(item), item LIMIT ?", job, most)
        parsed = {item: json.loads(problem) for item, problem in rows}
        return {item: Problem(Code(code), *rest) for item, (code, *rest) in parsed.items()}

    def write_inputs(
        self, job: str, request: Mapping[str, Any], tensors: Mapping[str, Placed]
    ) -> None:
        folder = self._state.jobs_folder / job
        try:
            with files.reporting_a_full_disk():
                folder.mkdir(mode=0o700)
            manifest: dict[str, list[Any]] = {}
            for name, tensor in tensors.items():
                if (ref := tensor.ref).file is not None:
                    # Where the file system has no hard links, it is copied with the rest.
                    with suppress(OSError):
                        os.link(ref.file, folder / (link := f"input-{len(manifest)}"))
                        manifest[name] = [link, ref.offset, ref.spec.as_json()]
            others = {name: tensor for name, tensor in tensors.items() if name not in manifest}
            files.write_new(folder / "inputs", _laid_out(others, manifest))
            files.write_new(
                folder / "manifest.json",
                [json.dumps({"request": request, "inputs": manifest}).encode()],
            )
            files.write_new(folder / _RESULTS, [])
            files.sync_folder(folder)
            files.sync_folder(folder.parent)
        except BaseException:
            files.remove(folder)
            raise

    def read_inputs(self, job: str) -> tuple[dict[str, Any], dict[str, Part]]:
        """With the request."""
        folder = self._state.jobs_folder / job
        try:
            manifest = json.loads((folder / "manifest.json").read_bytes())
        except (FileNotFoundError, ValueError):
            detail = "the job's inputs are missing from the state folder"
            raise Problem(Code.TENSOR_LOST, detail) from None
        return manifest["request"], {
            name: Part(TensorSpec.from_json(spec), offset, file=folder / file)
            for name, (file, offset, spec) in manifest["inputs"].items()
        }

    def write_results(self, job: str, offset: int, data: memoryview) -> None:
        files.write_at(self._state.jobs_folder / job / _RESULTS, offset, [data])

    def remove_inputs(self, job: str) -> None:
        files.remove_others(self._state.jobs_folder / job, [_RESULTS], "*")

    def remove_folder(self, job: str) -> None:
        files.remove(self._state.jobs_folder / job)

    async def add(self, row: JobRow) -> None:
        insert = "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        await self._state.change([(insert, astuple(row))])

    async def finish_items(
        self, job: str, outcomes: Mapping[str, ItemResults | Problem], results_end: int
    ) -> None:
        await self._state.change(
            _item_statement(job, item, outcome, results_end) for item, outcome in outcomes.items()
        )

    async def finished_items(self, job: str) -> set[str]:
        rows = await self._state.rows("SELECT item FROM job_items WHERE job = ?", job)
        return {item for (item,) in rows}

    async def stored_results(self, job: str) -> list[tuple[str, str]]:
        query = "SELECT item, results FROM job_items WHERE job = ? AND results IS NOT NULL"
        return await self._state.rows(f"{query} ORDER BY length(item), item", job)

    def results_of(self, job: str, stored: str) -> tuple[dict[str, Part], bool]:
        """One item's tensors, and whether they share their rows."""
        path = self._state.jobs_folder / job / _RESULTS
        tensors, shares_rows = json.loads(stored)
        parts = {
            name: Part(TensorSpec.from_json(spec), offset, file=path)
            for name, (spec, offset) in tensors.items()
        }
        return parts, shares_rows

    async def end(self, job: str, state: str, ended: float) -> None:
        update = "UPDATE jobs SET state = ?, ended = ? WHERE id = ?"
        await self._state.change([(update, (state, ended, job))], frees=True)

    async def delete(self, job: str) -> None:
        tables = ("job_items WHERE job", "jobs WHERE id")
        await self._state.change([(f"DELETE FROM {t} = ?", (job,)) for t in tables], frees=True)

    async def hand_over(self, owner: str, heir: str) -> None:
        await self._state.change([("UPDATE jobs SET owner = ? WHERE owner = ?", (heir, owner))])


def _laid_out(tensors: Mapping[str, Placed], manifest: dict[str, list[Any]]) -> Iterator[Piece]:
    """The bytes of `inputs`. Each tensor's place goes into `manifest`."""
    offset = 0
    for name, array in arrays_of(tensors).items():
        manifest[name] = ["inputs", offset, TensorSpec.of(array).as_json()]
        padding = -array.nbytes % ALIGNMENT
        yield from (bytes_of(array), bytes(padding))
        offset += array.nbytes + padding


def _item_statement(job: str, item: str, outcome: ItemResults | Problem, end: int) -> Statement:
    results = problem = None
    if isinstance(outcome, Problem):
        problem = json.dumps([outcome.code, outcome.detail, outcome.field])
    else:
        tensors = {name: [spec.as_json(), at] for name, (spec, at) in outcome.tensors.items()}
        results = json.dumps([tensors, outcome.shares_rows])
    return "INSERT INTO job_items VALUES (?, ?, ?, ?, ?)", (job, item, results, end, problem)

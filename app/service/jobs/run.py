"""Computes the unfinished items of a job, and puts each chunk's outcome on disk."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager

from app.calls.items import Items, items_of
from app.calls.options import CallOptions
from app.errors import Code, Problem
from app.formats.common import item_of
from app.memory import aligned
from app.pool.buffers import BufferPool, Lease
from app.pool.ipc import Caller, Results
from app.pool.placement import Resident, TensorHandle
from app.pool.tasks import Task, WorkerDied
from app.service.accounts import Accounts
from app.service.devices import Devices
from app.service.driver import Chunk, drive
from app.service.jobs.job import ERRORS_IN_MEMORY, Job, JobRequest
from app.service.parsing import Parser
from app.service.threads import BYTES_FOR_A_STEP, in_disk_thread, in_thread, shielded
from app.store import job_files
from app.store.checksums import Stored, checksum_of
from app.store.job_files import ItemResults
from app.store.jobs import JobStore

# These say nothing about the item, so it waits and is tried again.
TRANSIENT = (Code.STARTING, Code.DRAINING, Code.MEMORY_FULL, Code.DISK_FULL)
PAUSE_SECONDS = 0.5
_DEATHS_AN_ITEM_MAY_CAUSE = 2


class JobRun:
    def __init__(
        self,
        store: JobStore,
        accounts: Accounts,
        devices: Devices,
        buffer_pool: BufferPool,
        parser: Parser,
        job: Job,
    ) -> None:
        self._job, self._store, self._accounts = job, store, accounts
        self._devices, self._buffer_pool, self._parser = devices, buffer_pool, parser
        self._deaths: Counter[str] = Counter()

    async def run(self) -> None:
        """It first waits for a place among its owner's running jobs."""
        places = self._accounts[self._job.row.owner].running_jobs
        async with self._within(self._job.heading.timeout):
            await places.acquire()
        try:
            await self._run()
        finally:
            places.release()

    @asynccontextmanager
    async def _within(self, timeout: float | None) -> AsyncIterator[None]:
        """The seconds count from when the job was made."""
        try:
            async with asyncio.timeout(timeout and self._job.row.created + timeout - time.time()):
                yield
        except TimeoutError:
            detail = f"the job was not done within its deadline of {timeout:g} s"
            raise Problem(Code.DEADLINE_EXCEEDED, detail, "timeout") from None

    async def _options(self, request: JobRequest) -> CallOptions:
        job = self._job
        try:
            async with self._within(job.heading.timeout):
                return await request.options(job.row.owner, job.heading.name, self._parser)
        except WorkerDied as death:
            # Its program has been read before, so this says nothing about it.
            raise Problem(Code.STARTING, death.detail) from None

    async def _run(self) -> None:
        job, folder = self._job, self._store.folder_of(self._job.row.id)
        request, stored = await in_disk_thread(
            lambda: job_files.read_manifest(folder, job.row.manifest_checksum)
        )
        if job.resumed:
            self._deaths = await self._store.deaths(job.row.id)
            await self._fail_damaged(stored)
            job.resumed = False
        parts = {name: each.host for name, each in stored.items()}
        inputs = dict[str, TensorHandle](parts)
        with ExitStack() as held:
            # As residents, the inputs that all items share are mapped, sent and sorted once.
            for name in [name for name in parts if "/" not in name]:
                inputs[name] = resident = Resident(parts[name].spec, parts[name])
                held.callback(resident.release)
            items = await in_thread(lambda: items_of(inputs), BYTES_FOR_A_STEP * len(inputs))
            try:
                options = await self._options(JobRequest(**request))
                async with self._within(options.timeout):
                    while pending := await self._pending(items.own):
                        await self._spread(options, items, pending)
                return
            except Problem as problem:
                if problem.code in TRANSIENT:
                    raise
                reason = problem
        # By name, as the database does not know the items of a job from state format 2.
        await self._record(dict.fromkeys(await self._pending(items.own), reason), None)

    async def _fail_damaged(self, inputs: Mapping[str, Stored]) -> None:
        """Damage to an input that the items share is the whole job's problem."""
        damaged = await in_disk_thread(lambda: job_files.damaged_inputs(inputs))
        problems = {item_of(name)[0]: problem for name, problem in damaged.items()}
        if "" in problems:
            raise problems[""]
        await self._record({item: problems[item] for item in await self._pending(problems)}, None)

    async def _pending(self, items: Mapping[str, object]) -> list[str]:
        finished = await self._store.finished_items(self._job.row.id)
        return [item for item in items if item not in finished]

    async def _spread(
        self, options: CallOptions, items: Items[TensorHandle], pending: list[str]
    ) -> None:
        """Until all are done, or the workers of a cluster are no longer the same."""
        lanes, changes = self._devices.lanes(options.device), self._devices.changes
        # One more than there are workers, so that writing to disk idles none.
        lanes = [*lanes, lanes[0]][: len(pending)]
        await drive(
            options, items, pending, lanes, self._attempt, lambda: changes == self._devices.changes
        )

    async def _attempt(self, chunk: Chunk) -> int:
        try:
            done = await self._compute(chunk)
        except Problem as problem:
            if problem.code not in TRANSIENT:
                raise
            self._job.obstacle = problem
            await asyncio.sleep(PAUSE_SECONDS)
            return 0
        self._job.obstacle = None
        return done

    async def _compute(self, taken: Chunk) -> int:
        """Gives the number of items, from the front, that are now finished. It may reorder them."""
        row, (chunk, _, work, reads) = self._job.row, taken
        quota = self._accounts[row.owner].call_quota()
        with Lease(self._buffer_pool, quota, None) as space:
            task = Task(Caller(row.owner, f"job {row.id}"), work, space, reads, job=row.id)
            try:
                outcomes = (await self._devices.pool_of(work.options.device).run(task)).outcome
                outcomes = _before_transient_faults(outcomes)
                await self._record(dict(zip(chunk, outcomes, strict=False)), space)
                return len(outcomes)
            except WorkerDied as death:
                if death.item is None and len(chunk) > 1:
                    # Tried one by one, they show which it was.
                    return 0
                chunk.insert(0, chunk.pop(death.item or 0))
                self._deaths[chunk[0]] += 1
                if self._deaths[chunk[0]] < _DEATHS_AN_ITEM_MAY_CAUSE:
                    deaths = self._deaths[chunk[0]]
                    await shielded(self._store.set_deaths(row.id, chunk[0], deaths))
                    return 0
                reason = Problem(death.code, f"a worker died on this item twice: {death}")
            except Problem as problem:
                if problem.code in TRANSIENT:
                    raise
                # It may be the fault of any, or of all together, so they are tried one by one.
                if len(chunk) > 1:
                    return 0
                reason = problem
        await self._record({chunk[0]: reason}, None)
        return 1

    async def _record(self, outcomes: Mapping[str, Results | Problem], space: Lease | None) -> None:
        await shielded(self._write(outcomes, space.view() if space else memoryview(b"")))

    async def _write(self, outcomes: Mapping[str, Results | Problem], data: memoryview) -> None:
        job = self._job
        async with job.lock:
            start = aligned(job.results_end)
            end = start + len(data) if data else job.results_end

            def write() -> dict[str, ItemResults | Problem]:
                if data:
                    self._store.write_results(job.row.id, start, data)
                return {
                    item: each if isinstance(each, Problem) else _moved(each, data, start)
                    for item, each in outcomes.items()
                }

            with self._accounts[job.row.owner].storage.reserving(end - job.results_end):
                stored = await in_disk_thread(write)
            await self._store.finish_items(job.row.id, stored, end)
            self._accounts[job.row.owner].storage.count(end - job.results_end)
            job.results_end, job.finished = end, job.finished + len(outcomes)
            for item, each in outcomes.items():
                job.failed += isinstance(each, Problem)
                if isinstance(each, Problem) and len(job.errors) < ERRORS_IN_MEMORY:
                    # A copy, whose traceback holds no buffers.
                    job.errors[item] = Problem(each.code, each.detail, each.field)


def _before_transient_faults(outcomes: Sequence[Results | Problem]) -> Sequence[Results | Problem]:
    for place, outcome in enumerate(outcomes):
        if isinstance(outcome, Problem) and outcome.code in TRANSIENT:
            if place == 0:
                raise outcome
            return outcomes[:place]
    return outcomes


def _moved(results: Results, data: memoryview, start: int) -> ItemResults:
    """Their places once `data` lies at `start` of the job's results."""
    tensors = {}
    for name, at in results.offsets.items():
        spec = results.specs[name]
        tensors[name] = (spec, start + at, checksum_of(data[at : at + spec.nbytes]))
    return ItemResults(tensors, results.shares_rows)

"""All jobs: making, resuming, ending and removing them."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from app.calls.checks import reply_format
from app.calls.items import check_result_count
from app.calls.options import Callee
from app.errors import Code, Problem, excerpt, reporting_a_shortage
from app.formats.common import in_item
from app.formats.reply import Format, FormatPreference
from app.ops.record import Op
from app.pool.buffers import BufferPool, Lease
from app.pool.placement import HostTensor, TensorHandle, specs_of
from app.service.accounts import Accounts
from app.service.calls import CallRun
from app.service.devices import Devices
from app.service.durable import Durable
from app.service.jobs.job import ERRORS_IN_MEMORY, Job, JobHeader, JobRequest, State
from app.service.jobs.run import PAUSE_SECONDS, TRANSIENT, JobRun
from app.service.parsing import Parser
from app.service.tensor_io import Reply, TensorIO
from app.service.threads import BYTES_FOR_A_STEP, in_disk_thread, in_thread, on_behalf_of, shielded
from app.store import job_files
from app.store.jobs import JobRow, JobStore

# Of each user. Beyond it, the oldest that have ended expire early.
MAX_STORED_JOBS = 10_000

_log = logging.getLogger(__name__)


class PreparedJob(NamedTuple):
    heading: JobHeader
    request: JobRequest
    inputs: dict[str, TensorHandle]
    items: list[str]


class Jobs:
    def __init__(
        self,
        accounts: Accounts,
        store: JobStore,
        devices: Devices,
        buffer_pool: BufferPool,
        parser: Parser,
        retention: float,
    ) -> None:
        self._accounts, self._store, self._devices = accounts, store, devices
        self._run_of = partial(JobRun, store, accounts, devices, buffer_pool, parser)
        self.retention = retention
        # The oldest first, and by owner too.
        self._jobs: dict[str, Job] = {}
        self._by_owner: dict[str, dict[str, Job]] = {}
        self._by_idempotency_key: dict[tuple[str, str], Job] = {}
        self.unfinished: set[Job] = set()

    async def load(self) -> None:
        for row, progress in await self._store.load(ERRORS_IN_MEMORY):
            self._enter(Job(row, *progress, resumed=True))

    def resume(self) -> None:
        for job in self._jobs.values():
            if job in self.unfinished:
                self._start(job)

    async def close(self) -> None:
        """They stay as they are on disk, and go on at the next start."""
        await asyncio.gather(*map(self._halt, list(self.unfinished)))

    def of(self, owner: str | None) -> list[Job]:
        """Everyone's for None."""
        return list((self._jobs if owner is None else self._by_owner.get(owner, {})).values())

    def find(self, owner: str | None, job_id: str) -> Job:
        job = self._jobs.get(job_id)
        if job is None or owner not in (None, job.row.owner):
            detail = f"there is no job {excerpt(job_id)}; it may have expired"
            raise Problem(Code.JOB_NOT_FOUND, detail)
        return job

    def made_before(self, owner: str, idempotency_key: str | None) -> Job | None:
        return self._by_idempotency_key.get((owner, idempotency_key or ""))

    def state_of(self, job: Job) -> State:
        if job.row.ended is not None:
            # Results may have been lost since its end.
            return "cancelled" if job.row.state == "cancelled" else job.outcome
        pools = self._devices.pools.values()
        return "running" if job.finished or any(p.runs(job.row.id) for p in pools) else "queued"

    async def errors_of(self, job: Job) -> dict[str, Problem]:
        return job.errors if job.failed <= len(job.errors) else await self._store.errors(job.row.id)

    async def prepare(
        self, call: CallRun, callee: Callee, query: Mapping[str, str], lease: Lease
    ) -> PreparedJob:
        """Checks what concerns the whole job."""
        options, io = call.options, call.io
        if (options.preference.named or options.preference.accepted) is Format.SCIPY:
            detail = "a job's results cannot be a SciPy file; ask for npz, or make a plain call"
            raise Problem(Code.INVALID_PARAMETER, detail, "format")
        body_format, parts = await io.unpacked(await io.outlined(lease, options.selection))
        (items, largest), plan = await call.items(parts), None
        try:
            plan = await call.plan(largest, specs_of(items.of(largest)))
        except Problem:
            # A bad item of a batch fails alone, when its turn comes.
            if not largest:
                raise
        if plan is not None and not largest:
            reply_format(options, body_format, plan)
        check_result_count(len(items.own) * len(plan.results) if plan else 0)
        device = call.device_for_items(plan)
        await io.bring_to_host(call.residents)
        return PreparedJob(
            JobHeader(callee.name, *options.preference, body_format, options.timeout),
            JobRequest(None if isinstance(callee, Op) else callee.text, query, device),
            {**parts, **call.residents},
            list(items.own),
        )

    async def add(self, io: TensorIO, prepared: PreparedJob, key: str | None) -> Job:
        """Returns once the job is on disk. `key` is its idempotency key."""
        heading, request, inputs, items = prepared
        user, account = io.admission.user, io.admission.account
        size = len(request.program or "") + sum(tensor.spec.nbytes for tensor in inputs.values())
        text, now = json.dumps(heading._asdict()), time.time()
        row = JobRow(
            self._store.new_id(), user.name, user.key, key, text, len(items), size, now, "queued"
        )

        durable = {name: each.stored for name, each in inputs.items() if isinstance(each, Durable)}

        async def write_and_enter() -> Job:
            try:
                with account.storage.reserving(size):
                    await in_disk_thread(
                        lambda: self._store.write_inputs(row, request._asdict(), inputs, durable)
                    )
                async with account.lock:
                    if earlier := self.made_before(user.name, key):
                        return earlier
                    account.jobs.check(1)
                    account.storage.check(size)
                    await self._store.add(row, items)
                    self._start(job := self._enter(Job(row)))
                    return job
            finally:
                if row.id not in self._jobs:
                    await in_disk_thread(lambda: self._store.remove_folder(row.id))

        return await shielded(write_and_enter())

    def _enter(self, job: Job) -> Job:
        row, account = job.row, self._accounts[job.row.owner]
        self._jobs[row.id] = self._by_owner.setdefault(row.owner, {})[row.id] = job
        if row.idempotency_key:
            self._by_idempotency_key[row.owner, row.idempotency_key] = job
        account.storage.count(job.bytes_held)
        if row.ended is None:
            account.jobs.count(1)
            self.unfinished.add(job)
        else:
            job.over.set()
        return job

    def _leave(self, job: Job) -> None:
        row, account = job.row, self._accounts[job.row.owner]
        del self._jobs[row.id], self._by_owner[row.owner][row.id]
        self._by_idempotency_key.pop((row.owner, row.idempotency_key or ""), None)
        account.storage.count(-job.bytes_held)
        account.jobs.count(-(job in self.unfinished))
        self.unfinished.discard(job)

    def _start(self, job: Job) -> None:
        share = self._accounts[job.row.owner].threads
        job.runner = asyncio.create_task(on_behalf_of(share, partial(self._run_with_retries, job)))

    async def _run_with_retries(self, job: Job) -> None:
        run = self._run_of(job)
        while True:
            try:
                try:
                    with reporting_a_shortage():
                        await run.run()
                except Problem as problem:
                    if problem.code in TRANSIENT:
                        raise
                    await shielded(self._fail_the_rest(job, problem))
                await shielded(self._end(job, job.outcome))
                return
            except Problem as problem:
                job.obstacle = problem
                await asyncio.sleep(PAUSE_SECONDS)
            except Exception:
                _log.exception("job %s met a fault; it is tried again", job.row.id)
                job.obstacle = Problem(Code.INTERNAL_ERROR, "a fault; the server's log has it")
                await asyncio.sleep(60 * PAUSE_SECONDS)

    async def _fail_the_rest(self, job: Job, problem: Problem) -> None:
        async with job.lock:
            await self._store.fail_the_rest(job.row, problem)
            job.take(await self._store.progress(job.row.id, ERRORS_IN_MEMORY))

    async def _end(self, job: Job, state: State) -> None:
        async with job.lock:
            if job not in self.unfinished:
                return
            row, now = job.row, time.time()
            await self._store.end(row.id, state, now)
            await in_disk_thread(lambda: self._store.remove_inputs(row.id))
            account = self._accounts[row.owner]
            account.storage.count(-row.input_bytes)
            account.jobs.count(-1)
            row.state, row.ended, job.obstacle = state, now, None
            self.unfinished.remove(job)
            job.over.set()

    @staticmethod
    async def _halt(job: Job) -> None:
        if job.runner is not None:
            job.runner.cancel()
            await asyncio.wait([job.runner])

    async def cancel(self, job: Job) -> None:
        async def halt_and_end() -> None:
            await self._halt(job)
            try:
                await self._end(job, "cancelled")
            finally:
                if job in self.unfinished and job.runner is not None and job.runner.done():
                    self._start(job)

        await shielded(halt_and_end())

    async def delete(self, job: Job) -> None:
        async def remove() -> None:
            async with job.lock:
                if job.row.id in self._jobs:
                    await self._store.delete(job.row.id)
                    self._leave(job)
                    await in_disk_thread(lambda: self._store.remove_folder(job.row.id))

        await self.cancel(job)
        await shielded(remove())

    async def sweep(self) -> None:
        border = time.time() - self.retention
        for jobs in list(self._by_owner.values()):
            surplus = len(jobs) - MAX_STORED_JOBS
            for place, job in enumerate([job for job in jobs.values() if job.row.ended]):
                if place < surplus or (job.row.ended or 0) < border:
                    await self.delete(job)

    async def hand_over(self, owner: str, heir: str) -> None:
        await self._store.hand_over(owner, heir)
        for job in self.of(owner):
            self._leave(job)
            job.row.owner = heir
            self._enter(job)

    async def result(self, job: Job, preference: FormatPreference, io: TensorIO) -> Reply:
        if job.row.ended is None:
            detail = f"the job is {self.state_of(job)}, with {job.finished} of {job.row.items} "
            detail += f"items finished; wait with GET /v1/jobs/{job.row.id}?wait=60"
            raise Problem(Code.JOB_NOT_READY, detail)
        stored = await self._store.stored_results(job.row.id)
        if not stored:
            for item, problem in job.errors.items():
                if item == "" or problem.code is Code.TENSOR_LOST:
                    raise Problem(*problem.args)
        folder = self._store.folder_of(job.row.id)
        if lost := await in_disk_thread(lambda: job_files.lost_results(folder, stored)):
            # The caller took these for done, so the rest alone would pass for the whole.
            await shielded(self._lose(job, lost))
            detail = (
                f"{next(iter(lost.values()))}, so {len(lost)} more of its {job.row.items} items"
            )
            raise Problem(Code.TENSOR_LOST, f"{detail} have failed; fetch again for any others")

        def locate() -> tuple[dict[str, HostTensor], bool]:
            tensors, shares_rows = dict[str, HostTensor](), False
            for item, text in stored:
                results, shares_rows = job_files.results_of(folder, text)
                tensors |= {in_item(item, name): each.host for name, each in results.items()}
            return tensors, shares_rows and stored[0][0] == ""

        tensors, shares_rows = await in_thread(locate, BYTES_FOR_A_STEP * len(stored))
        preference = preference if any(preference) else job.heading.preference
        chosen = preference.choose(Format(job.heading.body_format), specs_of(tensors), shares_rows)
        return Reply(chosen, await io.framed(chosen, tensors))

    async def _lose(self, job: Job, lost: Mapping[str, Problem]) -> None:
        async with job.lock:
            # A job that was deleted meanwhile is not found, rather than damaged.
            self.find(None, job.row.id)
            _log.error("job %s lost %d results; run `gradwire-server check`", job.row.id, len(lost))
            await self._store.set_problems(job.row.id, lost)
            job.take(await self._store.progress(job.row.id, ERRORS_IN_MEMORY))

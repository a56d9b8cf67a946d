"""The parts of a running server, and what concerns them all: admitting, sweeping and stopping."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from app.errors import Code, Problem
from app.pool.buffers import BufferPool
from app.service.accounts import Accounts
from app.service.admission import Admission
from app.service.devices import Devices
from app.service.garbage import Collections
from app.service.jobs import Jobs
from app.service.models import Models
from app.service.parsing import Parser
from app.service.programs import Programs
from app.service.residents import Residents
from app.service.shutdown import ShutdownSaver
from app.service.tensor_io import TensorIO
from app.service.threads import in_disk_thread, shielded
from app.service.write_order import now
from app.settings import Settings
from app.store.jobs import JobStore
from app.store.keys import LOCAL_USER, User
from app.store.programs import ProgramStore
from app.store.state import State
from app.store.tensors import TensorStore
from app.store.users import LimitStore

_SWEEP_SECONDS = 1
# Keys are made and revoked by another process, so the database has to be asked.
_KEY_SECONDS = 0.2

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, devices: Devices, state: State) -> None:
        self.limits = limits = settings.limits
        self.keys, self.state_folder = state.keys, state.folder
        self._cleanup = state.cleanup
        self.devices = devices
        self.buffers = BufferPool(limits.max_buffer_bytes)
        self.accounts = Accounts(limits, self.buffers.quota, LimitStore(state))
        self.residents = Residents(self.accounts, TensorStore(state))
        self.parser = Parser(self.accounts, devices, self.buffers)
        self.programs = Programs(self.accounts, ProgramStore(state), self.parser)
        self.models = Models(self.programs)
        self.jobs = Jobs(
            self.accounts,
            JobStore(state),
            self.devices,
            self.buffers,
            self.parser,
            limits.job_retention,
        )
        self._has_spares = settings.spare_workers > 0
        self._collections = Collections()
        self.draining = False
        self.in_flight: set[Admission] = set()
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self.devices.start()
        for part in (self.accounts, self.residents, self.programs, self.jobs):
            await part.load()
        self._collections.start()
        self.jobs.resume()
        self._chores = [
            asyncio.create_task(_every(_SWEEP_SECONDS, self._sweep)),
            asyncio.create_task(_every(_KEY_SECONDS, self._stop_what_is_revoked)),
        ]
        if self._has_spares:
            await self._keep_a_spare()
            self._chores.append(asyncio.create_task(_every(_KEY_SECONDS, self._keep_a_spare)))

    async def drain(self, seconds: float, hurried: Callable[[], bool]) -> None:
        """Lets the calls in flight finish, and saves the kept tensors."""
        began = time.monotonic()
        saver = ShutdownSaver(self.residents, self._internal_io, began + seconds, hurried)
        # Saving starts by half time, so that one slow call cannot cost everyone's tensors.
        for end in (began + seconds / 2, began + seconds):
            while self.in_flight and time.monotonic() < end and not hurried():
                await asyncio.sleep(0.02)
            idle = not self.in_flight
            await saver.save_all()
            if idle:
                break
        await self.close()
        saver.report()

    def _internal_io(self, owner: str) -> TensorIO:
        """For the server's own work on a user's tensors, which is no call in flight."""
        user, account = User(owner, admin=False), self.accounts[owner]
        admission = Admission(user, "stopping", account, self.buffers, set(), counted=False)
        return TensorIO(admission, self.devices, self.limits)

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        for admission in self.in_flight:
            reason = Problem(Code.DRAINING, "the server stopped before this call was done")
            admission.deadline.interrupt(reason)
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.jobs.close()
        await self.devices.close()

    def check_ready(self) -> None:
        self._check_not_draining()
        self.devices.check_ready()

    def _check_not_draining(self) -> None:
        if self.draining:
            raise Problem(Code.DRAINING, "the server is shutting down and takes no new calls")

    def admit(self, user: User, request_id: str, counted: bool = True) -> Admission:
        """For a request that moves tensors, before any of its body is read."""
        self._check_not_draining()
        account = self.accounts[user.name]
        return Admission(user, request_id, account, self.buffers, self.in_flight, counted)

    async def stop_user(self, owner: str, jobs_too: bool) -> tuple[int, int]:
        """Gives the numbers of calls and of jobs that were stopped."""
        calls = sum(
            admission.deadline.interrupt(Problem(Code.STOPPED, "an admin stopped this call"))
            for admission in self.in_flight
            if admission.user.name == owner
        )
        jobs = [job for job in self.jobs.unfinished if jobs_too and job.row.owner == owner]
        await asyncio.gather(*map(self.jobs.cancel, jobs))
        return calls, len(jobs)

    async def settle_inheritance(self) -> None:
        """The first admin gets what was stored before there were keys."""
        local = LOCAL_USER.name
        if not (local in self.residents.owners or self.programs.of(local) or self.jobs.of(local)):
            return

        async def hand_over(heir: str) -> None:
            async with self.accounts[local].lock, self.accounts[heir].lock:
                for part in (self.residents, self.programs, self.jobs):
                    await part.hand_over(local, heir)

        if heir := self.keys.first_admin():
            try:
                await shielded(hand_over(heir))
            except Problem as problem:
                _log.warning("%s cannot inherit yet: %s", heir, problem)

    async def _sweep(self) -> None:
        self.buffers.discard_unneeded()
        self._collections.catch_up(idle=not (self.in_flight or self.jobs.unfinished))
        if self._cleanup.put_off:
            await in_disk_thread(self._cleanup.catch_up)
        await self.residents.sweep(min((each.arrived for each in self.in_flight), default=now()))
        await self.jobs.sweep()

    async def _keep_a_spare(self) -> None:
        """A server with no keys has one user, and so nobody to keep it for."""
        if self.keys.any_ever_made():
            self.devices.pools["cpu"].keep_a_spare()

    async def _stop_what_is_revoked(self) -> None:
        if not (self.in_flight or self.jobs.unfinished) or not (revoked := self.keys.revoked()):
            return
        for admission in self.in_flight:
            if admission.user.key in revoked:
                admission.deadline.interrupt(Problem(Code.UNAUTHORIZED, "the key has been revoked"))
        jobs = [job for job in self.jobs.unfinished if job.row.key in revoked]
        await asyncio.gather(*map(self.jobs.cancel, jobs))


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Problem as problem:
            _log.warning("%s has to wait: %s", chore.__name__.strip("_"), problem)
        except Exception:
            _log.exception("%s failed", chore.__name__.strip("_"))

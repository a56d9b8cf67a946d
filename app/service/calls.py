"""Admits a call, takes its body, checks it, has it computed, and frames its reply."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from app.errors import Code, Problem, in_units
from app.formats import reply as replies
from app.formats import request
from app.formats.common import Piece
from app.formats.reply import Format
from app.kernels.cuda.driver import Gpus
from app.memory import ALIGNMENT
from app.ops.record import Specs
from app.pool.buffers import BufferStock, Lease
from app.pool.messages import Caller, Results, Task
from app.schemas.calls import Order, TensorDescription, check
from app.service.devices import Devices
from app.settings import Settings

# Work on fewer bytes than this takes less time than handing it to a thread.
_INLINE_BYTES = 1 << 16
_SWEEP_SECONDS = 5

Outcome = TypeVar("Outcome")


class Timing(NamedTuple):
    """In seconds."""

    decode: float
    queue: float = 0
    compute: float = 0
    encode: float = 0


class Reply(NamedTuple):
    """Its pieces are views of shared memory, good until the call's context ends."""

    format: Format
    pieces: list[Piece]
    device: str
    timing: Timing


class Service:
    def __init__(self, settings: Settings, gpus: Gpus) -> None:
        self.limits = limits = settings.limits
        self.devices = Devices(settings, gpus)
        # Any one call that is within its own limits must fit.
        self.buffers = BufferStock(
            max(limits.max_buffer_bytes, limits.max_body_bytes + limits.max_call_bytes)
        )
        self.draining = False
        self.in_flight: set[AdmittedCall] = set()
        self._sweeper: asyncio.Task[None] | None = None

    def start(self) -> None:
        self.devices.start()
        self._sweeper = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
        for call in self.in_flight:
            call.interrupt(Problem(Code.DRAINING, "the server stopped before this call was done"))
        await self.devices.close()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.buffers.discard_unneeded()

    def check_ready(self) -> None:
        self._check_not_draining()
        self.devices.check_ready()

    def _check_not_draining(self) -> None:
        if self.draining:
            raise Problem(Code.DRAINING, "the server is shutting down and takes no new calls")

    @contextmanager
    def admit(
        self, caller: Caller, order: Order, body_size: int | None
    ) -> Iterator["AdmittedCall"]:
        """Refuses before any of the body is read, if it can."""
        self.check_body_size(body_size or 0)
        self._check_not_draining()
        self.devices.check_room(order.device)
        self.buffers.check_room(body_size or 0)
        with ExitStack() as leases:
            call = AdmittedCall(self, caller, order, body_size, leases)
            self.in_flight.add(call)
            try:
                yield call
            finally:
                self.in_flight.remove(call)

    def check_body_size(self, size: int) -> None:
        if size > self.limits.max_body_bytes:
            raise Problem(
                Code.BODY_TOO_LARGE,
                f"the body has {size} bytes or more, but the limit is "
                f"{self.limits.max_body_bytes} ({in_units(self.limits.max_body_bytes)})",
            )


class AdmittedCall:
    def __init__(
        self,
        service: Service,
        caller: Caller,
        order: Order,
        body_size: int | None,
        leases: ExitStack,
    ) -> None:
        self._service = service
        self._caller = caller
        self._order = order
        self._leases = leases
        self._body = leases.enter_context(service.buffers.lease(body_size))
        self._body.buffer.map(body_size or 0)
        self._deadline: asyncio.Timeout | None = None
        self._interruption: Exception | None = None

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """What runs in here is stopped by the deadline, or by `interrupt`."""
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                yield
        except TimeoutError:
            detail = f"the call was not done within its deadline of {seconds:g} s"
            raise self._interruption or Problem(Code.DEADLINE_EXCEEDED, detail, "timeout") from None
        finally:
            self._deadline = self._interruption = None

    def interrupt(self, reason: Exception) -> None:
        """Brings the deadline forward to now, with another error."""
        if self._deadline is not None and not self._deadline.expired():
            self._interruption = reason
            self._deadline.reschedule(0)

    async def upload(self, chunks: AsyncIterator[bytes]) -> None:
        """Memory is taken as bytes arrive, so a claimed length alone ties up none."""
        body = self._body
        async for chunk in chunks:
            start = body.size
            self._service.check_body_size(start + len(chunk))
            body.resize(start + len(chunk))
            body.view()[start:] = chunk

    async def answer(self) -> Reply:
        service, order, body = self._service, self._order, self._body
        started = time.perf_counter()
        outline = await _off_the_loop(
            body, lambda view: request.outline(view, order.selection, service.limits)
        )
        plan = None
        if outline.specs is not None:
            plan, _ = check(order, outline.format, outline.specs, service.limits)
        planned = None if plan is None else plan.results
        order = order._replace(device=service.devices.choose(order.device, plan, outline.specs))
        decode = time.perf_counter() - started
        if order.dry_run and planned is not None:
            return Reply(Format.JSON, [_described(planned)], order.device, Timing(decode))

        space = self._reply_space(planned)
        results, queue, compute = await service.devices.pool_of(order.device).run(
            Task(self._caller, order, outline), body, space
        )
        timing = Timing(decode, queue, compute)
        if order.dry_run:
            return Reply(Format.JSON, [_described(results.specs)], order.device, timing)
        started = time.perf_counter()
        pieces = await _off_the_loop(space, lambda view: _framed(results, view))
        return Reply(
            results.format,
            pieces,
            order.device,
            timing._replace(encode=time.perf_counter() - started),
        )

    def _reply_space(self, planned: Specs | None) -> Lease:
        size = sum(spec.nbytes + -spec.nbytes % ALIGNMENT for spec in (planned or {}).values())
        known = planned is not None and not any(spec.open_axes for spec in planned.values())
        space = self._leases.enter_context(
            self._service.buffers.lease(max(size - ALIGNMENT, 0) if known else None)
        )
        space.resize(size)
        return space


async def _off_the_loop(lease: Lease, work: Callable[[memoryview], Outcome]) -> Outcome:
    """A thread cannot be stopped, so it holds the buffer even if the call is given up."""
    view = lease.view()
    if lease.size <= _INLINE_BYTES:
        return work(view)

    def finished(future: "asyncio.Future[Outcome]") -> None:
        lease.release()
        future.exception()

    future = asyncio.get_running_loop().run_in_executor(None, work, view)
    lease.hold()
    future.add_done_callback(finished)
    return await asyncio.shield(future)


def _described(specs: Specs) -> bytes:
    return json.dumps(
        {name: TensorDescription.of(s).model_dump() for name, s in specs.items()}
    ).encode()


def _framed(results: Results, space: memoryview) -> list[Piece]:
    if results.text is not None:
        return [space[results.text]]
    tensors = {
        name: np.ndarray(spec.shape, spec.dtype, space[results.offsets[name] :])
        for name, spec in results.specs.items()
    }
    return replies.write(results.format, tensors)

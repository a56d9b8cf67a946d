"""A call's life: pin its residents, check it, have it computed, frame its reply, keep results."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import islice

from app.calls.checks import checked_plan, reply_format
from app.calls.items import Items, check_result_count, items_of, joined, of_item
from app.calls.options import CallOptions
from app.engine import Plan
from app.engine.defaults import DEFAULT
from app.errors import Code, Problem
from app.formats.common import Piece, in_item, item_of
from app.formats.reply import Format
from app.memory import Memory, aligned
from app.ops.record import Specs
from app.pool.buffers import Lease
from app.pool.ipc import Compute, KeepTarget, Results, Unpacked
from app.pool.placement import HostTensor, Resident, TensorHandle
from app.schemas.descriptions import TensorDescription
from app.service.batching import Chunks, largest_of, run_concurrently
from app.service.residents import Residents
from app.service.tensor_io import UNKNOWN, Body, Reply, TensorIO, Timing, parts_of
from app.service.threads import BYTES_FOR_A_STEP, in_cancellable_thread, in_thread
from app.settings import Limits

_STEPS_CHECKED_EARLY = 64
_FEW_TENSORS = 1024

# Makes a reply's body of the results.
Frame = Callable[[Format, Mapping[str, HostTensor]], Awaitable[list[Piece]]]


class _NotPlannedYet(Exception):
    pass


def _refuse_to_build() -> None:
    raise _NotPlannedYet


class CallDriver:
    def __init__(
        self, options: CallOptions, io: TensorIO, residents: Residents, frame: Frame | None = None
    ) -> None:
        """From here on the call keeps the values that its `use` names have now."""
        self.options, self.io, self._frame = options, io, frame or io.framed
        self._admission, self._devices, self._names = io.admission, io.devices, residents
        self._owner = io.admission.user.name
        use = {name: path for name, path in options.use.items() if not name.startswith(DEFAULT)}
        self.residents = residents.pin_all(self._owner, use)
        for name in sorted(options.use.keys() - use.keys()):
            # The body may make a default needless. If not, planning says that it is missing.
            with suppress(Problem):
                self.residents |= residents.pin_all(self._owner, {name: options.use[name]})
        self._admission.own_all(self.residents.values())
        self._kept: dict[str, Resident] = {}
        self._decode = self._encode = 0.0

    async def answer(self, lease: Lease) -> Reply:
        started = time.perf_counter()
        body = await self.io.outlined(lease, self.options.selection)
        self._decode = time.perf_counter() - started
        return await self.answer_outlined(body)

    async def answer_outlined(self, body: Body) -> Reply:
        names = (*(body.outline.specs or ()), *self.residents)
        if not any(item_of(name)[0] for name in names if "/" in name):
            return await self._plain(body)
        return await self._batch(*await self.io.unpacked(body))

    async def commit(self) -> None:
        """Once nothing else can fail."""
        if self._kept:
            named = {self.options.keep[result]: each for result, each in self._kept.items()}
            await self._names.keep(self._owner, named, self.options.ttl, self._admission.arrived)

    async def plan(self, item: str, specs: Specs) -> Plan:
        def check(stop: Callable[[], None]) -> Plan:
            try:
                return checked_plan(self.options, specs, self.io.limits, stop)
            except Problem as problem:
                raise of_item(item, problem) from None

        started = time.perf_counter()
        try:
            # A plan that is known takes less time to look up than a thread takes to wake.
            plan = check(_refuse_to_build) if self._few_tensors else None
        except _NotPlannedYet:
            plan = None
        plan = plan or await in_cancellable_thread(check, self._steps * BYTES_FOR_A_STEP)
        self._decode += time.perf_counter() - started
        return plan

    @property
    def _few_tensors(self) -> bool:
        target = self.options.call.target
        return isinstance(target, str) or len(target.inputs) + len(target.outputs) < _FEW_TENSORS

    @property
    def _steps(self) -> int:
        target = self.options.call.target
        return 1 if isinstance(target, str) else len(target.steps) + len(target.inputs)

    async def items(self, parts: Mapping[str, HostTensor]) -> tuple[Items[TensorHandle], str]:
        """With the largest, which stands for all in the choice of a device."""

        def sort_out() -> tuple[Items[TensorHandle], str]:
            items = items_of(joined(dict[str, TensorHandle](parts), self.residents))
            return items, largest_of(items)

        return await in_thread(sort_out, len(parts) * BYTES_FOR_A_STEP)

    def device_for_items(self, largest: Plan | None) -> str:
        """`cuda` stands for all GPUs, which can share the items if no input lies on one."""
        device = self._devices.choose(self.options.device, self.residents, largest)
        free = self.options.device in ("auto", "cuda") and device != "cpu"
        return "cuda" if free and not any(each.gpu for each in self.residents.values()) else device

    async def _plain(self, body: Body) -> Reply:
        options, plan = self.options, None
        if body.outline.specs is not None:
            specs = joined(body.outline.specs, specs_of(self.residents))
            plan = await self.plan("", specs)
            reply_format(options, body.outline.format, plan)
        device = self._devices.choose(options.device, self.residents, plan)
        if options.dry_run and plan is not None:
            return self._reply(Format.JSON, [_described(plan.results)], device)

        self._devices.pool_of(device).check_room(self._owner)
        await self.io.bring_to_host(self.residents, but=device)
        keeps = self._room_to_keep(plan, device)
        parts = body.parts
        inputs: dict[str, TensorHandle] = {**(parts or {}), **self.residents}
        work = Compute(
            options.on(device),
            body.outline.format,
            {name: tensor.ref for name, tensor in inputs.items()},
            body.packed if parts is None else None,
            KeepTarget(keeps.number, {})
            if isinstance(keeps, Lease)
            else KeepTarget(None, {name: each.number for name, each in keeps.items()}),
        )
        space = self._admission.lease(None if plan is None else _room_for(plan.returned))
        reads = [*inputs.values(), *([body.whole] if parts is None else [])]
        written = keeps if isinstance(keeps, Lease) else keeps.values()
        completed = await self.io.run(device, work, space, reads, written)
        results: Results | Unpacked = completed.outcome
        if isinstance(results, Unpacked):
            return await self._batch(results.format, parts_of(results, space))
        if options.dry_run:
            return self._reply(Format.JSON, [_described(results.specs)], device)

        if isinstance(keeps, Lease):
            self._kept = self._kept_in(keeps, results)
        else:
            self._kept = keeps
            for name, kept in keeps.items():
                kept.spec, kept.home = results.specs[name], completed.worker.home
                kept.nbytes = kept.spec.nbytes
        if results.format is None:
            return self._reply(None, [], device)
        if results.text is not None:
            return self._reply(results.format, [space.view()[results.text]], device)
        return await self._framed(results.format, _placed("", results, space), device)

    def _room_to_keep(self, plan: Plan | None, device: str) -> Lease | dict[str, Resident]:
        """On this machine's CPU they are computed straight into one buffer."""
        keep = self.options.keep
        if self.options.dry_run or not keep:
            return {}
        specs = plan.kept if plan else [(UNKNOWN, len(keep))]
        size = sum([spec.nbytes * count for spec, count in specs])
        self._names.check_room_to_keep(self._owner, keep.values(), size)
        if not self._devices.keeps_in_shared_memory(device):
            return {name: self._admission.own(Resident(UNKNOWN)) for name in keep}
        self._admission.account.kept_buffers.merge(self.io.lease_to_keep)
        self._names.check_buffer_to_keep(self._owner, keep.values())
        if any(spec.open_axes for spec, _ in specs):
            return self.io.lease_to_keep(None)
        return self.io.lease_to_keep(sum([aligned(s.nbytes) * n for s, n in specs]))

    def _kept_in(self, lease: Lease, results: Results) -> dict[str, Resident]:
        # Again, as other calls may have ended meanwhile.
        self._names.check_buffer_to_keep(self._owner, self.options.keep.values())
        offsets = results.kept or {}
        kept = {name: Resident(results.specs[name]) for name in offsets}
        self._admission.own_all(kept.values())
        places = dict(zip(kept.values(), offsets.values(), strict=True))
        self._admission.account.kept_buffers.add(lease, places)
        return kept

    async def _batch(self, body_format: Format, parts: Mapping[str, HostTensor]) -> Reply:
        options = self.options
        refuse_keep(options, "a batch")
        items, largest = await self.items(parts)
        # Workers check every item. Here a bounded share is, so that most mistakes skip the queue.
        sample = [*islice(items.own, _STEPS_CHECKED_EARLY // max(self._steps, 1)), largest]
        plans = {item: await self.plan(item, specs_of(items.of(item))) for item in sample}
        planned = {in_item(i, n): s for i, plan in plans.items() for n, s in plan.results.items()}
        options.preference.choose(body_format, planned, shares_rows=False)
        device = self.device_for_items(plans[largest])
        lanes = self._devices.lanes(device)[: len(items.own)]
        self._devices.pool_of(lanes[0]).check_room(self._owner)
        if not options.dry_run:
            await self.io.bring_to_host(self.residents, but=device)

        chunks, results = Chunks(items, items.own, len(lanes)), _Gathered(self.io.limits)
        await run_concurrently(self._lane(lane, chunks, results) for lane in lanes)
        tensors = {name: part for item in items.own for name, part in results.of[item].items()}
        chosen = options.preference.choose(body_format, specs_of(tensors), shares_rows=False)
        if options.dry_run:
            text = await in_thread(lambda: _described(specs_of(tensors)))
            return self._reply(Format.JSON, [text], lanes[0])
        return await self._framed(chosen, tensors, lanes[0])

    async def _lane(self, device: str, chunks: Chunks, results: "_Gathered") -> None:
        options, space = self.options.on(device), self._admission.lease(None)
        while chunk := chunks.take():
            work, reads = chunks.work(options, chunk)
            completed = await self.io.run(device, work, space, reads, reply_start=space.size)
            for item, outcome in zip(chunk, completed.outcome, strict=False):
                if isinstance(outcome, Problem):
                    raise of_item(item, outcome)
                results.add(item, outcome, space)
            chunks.settle(chunk, len(completed.outcome))

    async def _framed(
        self, chosen: Format, tensors: Mapping[str, HostTensor], device: str
    ) -> Reply:
        started = time.perf_counter()
        pieces = await self._frame(chosen, tensors)
        self._encode = time.perf_counter() - started
        return self._reply(chosen, pieces, device)

    def _reply(self, chosen: Format | None, pieces: list[Piece], device: str) -> Reply:
        io = self.io
        timing = Timing(self._decode, io.queue_seconds, io.compute_seconds, self._encode)
        return Reply(chosen, pieces, device, timing)


def refuse_keep(options: CallOptions, where: str) -> None:
    if options.keep:
        detail = f"keep cannot be used in {where}; make a plain call for what is to be kept"
        raise Problem(Code.INVALID_PARAMETER, detail, "keep")


def specs_of(tensors: Mapping[str, TensorHandle]) -> Specs:
    return {name: tensor.spec for name, tensor in tensors.items()}


def _placed(item: str, results: Results, space: Lease) -> dict[str, HostTensor]:
    """After a dry run they have specs but no place."""
    offsets = results.offsets or dict.fromkeys(results.specs, 0)
    return {in_item(item, n): HostTensor(results.specs[n], at, space) for n, at in offsets.items()}


class _Gathered:
    """A batch's results so far, which together are held to the limits of one call."""

    def __init__(self, limits: Limits) -> None:
        self.of: dict[str, dict[str, HostTensor]] = {}
        self._memory = Memory(limits.max_call_bytes)
        self._count = 0

    def add(self, item: str, results: Results, space: Lease) -> None:
        self.of[item] = _placed(item, results, space)
        self._count += len(results.specs)
        check_result_count(self._count)
        size = sum(results.specs[name].nbytes for name in results.offsets)
        self._memory.require(size, what="the results of all items")
        self._memory.used += size


def _room_for(results: Specs) -> int | None:
    end = 0
    for spec in results.values():
        if spec.open_axes:
            return None
        end = aligned(end) + spec.nbytes
    return end


def _described(specs: Specs) -> bytes:
    described = {name: TensorDescription.of(spec).model_dump() for name, spec in specs.items()}
    return json.dumps(described).encode()

"""A call's life: pin its residents, check it, have it computed, frame its reply, keep results."""

import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice

from app.calls.checks import checked_plan, reply_format
from app.calls.items import Items, check_result_count, is_a_batch, items_of, joined, of_item
from app.calls.options import CallOptions
from app.engine import Outline, Plan, Program
from app.errors import Code, Problem
from app.formats.common import Piece, in_item
from app.formats.reply import Format
from app.kernels import gpu_number
from app.memory import Memory, aligned
from app.ops.record import Specs
from app.pool.buffers import Lease
from app.pool.ipc import Compute, KeepTarget, MakePlan, Results, Unpacked
from app.pool.placement import HostTensor, Resident, TensorHandle, specs_of
from app.pool.tasks import Completed, Task
from app.schemas.descriptions import TensorDescription
from app.service.driver import Chunk, drive
from app.service.residents import Residents
from app.service.tensor_io import UNKNOWN, Body, Reply, TensorIO, parts_of, whole
from app.service.threads import BYTES_FOR_A_STEP, in_cancellable_thread, in_thread

_STEPS_CHECKED_EARLY = 64
_FEW_TENSORS = 1024
_RENDERED_ON_A_GPU = 1 << 18

# Makes a reply's body of the results.
Frame = Callable[[Format, Mapping[str, HostTensor]], Awaitable[list[Piece]]]


class _NotPlannedYet(Exception):
    pass


def _refuse_to_build() -> None:
    raise _NotPlannedYet


class CallRun:
    """A plain call or a batch. A job is checked by one of these too, and then has a `JobRun`."""

    def __init__(
        self, options: CallOptions, io: TensorIO, residents: Residents, frame: Frame | None = None
    ) -> None:
        """From here on the call keeps the values that its `use` names have now."""
        self.options, self.io, self._frame = options, io, frame or io.framed
        self._admission, self._devices, self._names = io.admission, io.devices, residents
        self._owner = io.admission.user.name
        self.residents = residents.pin_all(self._owner, options.use)
        for name, path in options.default_use:
            # The body may make a default needless. If not, planning says that it is missing.
            with suppress(Problem):
                self.residents |= residents.pin_all(self._owner, {name: path})
        self._admission.own_all(self.residents.values())
        self._kept: dict[str, Resident] = {}
        target = options.call.target
        self._steps = 1 if isinstance(target, str) else target.step_count + len(target.inputs)
        self._tensors = 1 if isinstance(target, str) else len(target.inputs) + target.output_count

    async def answer(self, lease: Lease) -> Reply:
        body = await self.io.outlined(lease, self.options.selection)
        # Unpacking cannot give way to other users, so a GPU's one worker unpacks only small JSON.
        small_json = body.outline.format is Format.JSON and body.outline.specs is not None
        if (
            body.parts is None
            and (small_json or not self._devices.may_choose_a_gpu(self.options.device))
            and not is_a_batch([*(body.outline.specs or ()), *self.residents])
        ):
            # The worker that computes it unpacks it too, which saves a trip and a copy.
            return await self.answer_with(body.outline.format, {}, body)
        return await self.answer_with(*await self.io.unpacked(body))

    async def answer_with(
        self, body_format: Format, parts: Mapping[str, HostTensor], packed: Body | None = None
    ) -> Reply:
        """The body's tensors are `parts`, or are still in `packed`."""
        options, io = self.options, self.io
        items, largest = await self.items(parts)
        if is_batch := bool(largest):
            refuse_keep(options, "a batch")
        plan = await self._check(body_format, items, largest, packed)
        if is_batch:
            device = self.device_for_items(plan)
            devices = self._devices.lanes(device)[: len(items.own)]
        else:
            devices = [device := self._devices.choose(options.device, self.residents, plan)]
            if options.dry_run and plan is not None:
                return await self._dry_reply(plan.results, device)
        self._devices.pool_of(devices[0]).check_room(self._owner)
        if self.residents:
            await io.bring_to_host(self.residents, but=device)

        keeps = self._room_to_keep(plan, device) if options.keep and not options.dry_run else {}
        size = _room_for(plan.returned) if plan and not is_batch else None
        spaces = [self._admission.lease(size) for _ in devices]
        gathered = _Gathered(io.limits.max_call_bytes)
        chosen = self._format_left_to_a_cpu(body_format, plan, size or 0, devices[0])

        async def compute(chunk: Chunk) -> int:
            work, reads, space = chunk.work, chunk.reads, spaces[chunk.lane]
            if not is_batch:
                raw = packed and packed.raw
                in_body = None if chosen else body_format
                work = Compute(*work[:3], in_body, _target_of(keeps), raw)
                reads += [whole(packed.lease)] if packed else []
            written = keeps if isinstance(keeps, Lease) else keeps.values()
            start = space.size if is_batch else 0
            completed = await io.run(work.options.device, work, space, reads, written, start)
            return gathered.add(chunk, completed, space)

        await drive(options, items, items.own, devices, compute)
        if isinstance(unpacked := gathered.last.outcome, Unpacked):
            return await self.answer_with(unpacked.format, parts_of(unpacked.tensors, spaces[0]))
        if is_batch:
            return await self._batch_reply(body_format, gathered.placed(items.own), devices[0])
        results = gathered.of[""][0]
        if options.dry_run:
            return await self._dry_reply(results.specs, device)
        if options.keep:
            self._take_kept(keeps, results, gathered.last)
        return await self._plain_reply(gathered, chosen or results.format, device)

    async def commit(self) -> None:
        """Once nothing else can fail."""
        if self._kept:
            named = {self.options.keep[result]: each for result, each in self._kept.items()}
            await self._names.keep(self._owner, named, self.options.ttl, self._admission.arrived)

    async def plan(self, item: str, specs: Specs) -> Plan:
        def check(stop: Callable[[], None], made: Outline | None = None) -> Plan:
            return checked_plan(self.options, specs, self.io.limits, stop, made)

        started = time.perf_counter()
        # A plan that is known takes less time to look up than a thread takes to wake.
        lookup_cost = 0 if self._tensors < _FEW_TENSORS else None
        try:
            with suppress(_NotPlannedYet):
                if lookup_cost == 0:
                    return check(_refuse_to_build)
                return await in_thread(lambda: check(_refuse_to_build))
            if isinstance(self.options.call.target, str | Program):
                return await in_cancellable_thread(check, self._steps * BYTES_FOR_A_STEP)
            # Only a worker has the steps of a long program.
            work, reply = MakePlan(self.options, specs), self._admission.lease(0)
            task = Task(self._admission.caller, work, reply)
            made = (await self._devices.pool_of("cpu").run(task)).outcome
            return await in_thread(lambda: check(_refuse_to_build, made), lookup_cost)
        except Problem as problem:
            raise of_item(item, problem) from None
        finally:
            self.io.decode_seconds += time.perf_counter() - started

    async def items(self, parts: Mapping[str, HostTensor]) -> tuple[Items[TensorHandle], str]:
        """With the largest, which stands for all in the choice of a device."""

        tensors: dict[str, TensorHandle] = joined(parts, self.residents)
        if not is_a_batch(tensors):
            return Items(tensors, {"": {}}), ""

        def sort_out() -> tuple[Items[TensorHandle], str]:
            own = (items := items_of(tensors)).own
            return items, max(own, key=lambda item: sum(t.spec.nbytes for t in own[item].values()))

        return await in_thread(sort_out, len(parts) * BYTES_FOR_A_STEP)

    def device_for_items(self, largest: Plan | None) -> str:
        """`cuda` stands for all GPUs, which can share the items if no input lies on one."""
        device = self._devices.choose(self.options.device, self.residents, largest)
        free = self.options.device in ("auto", "cuda") and device != "cpu"
        return "cuda" if free and not any(each.gpu for each in self.residents.values()) else device

    async def _check(
        self, body_format: Format, items: Items[TensorHandle], largest: str, packed: Body | None
    ) -> Plan | None:
        """Gives the plan of the largest item, unless only a worker can find its shapes."""
        if not largest:
            if (in_body := packed.outline.specs if packed else {}) is None:
                return None
            plan = await self.plan("", joined(in_body, specs_of(items.shared)))
            reply_format(self.options, body_format, plan)
            return plan
        # Workers check every item. Here a bounded share is, so that most mistakes skip the queue.
        sample = [*islice(items.own, _STEPS_CHECKED_EARLY // max(self._steps, 1)), largest]
        plans = {item: await self.plan(item, specs_of(items.of(item))) for item in sample}
        planned = {in_item(i, n): s for i, plan in plans.items() for n, s in plan.results.items()}
        self.options.preference.choose(body_format, planned, shares_rows=False)
        return plans[largest]

    def _room_to_keep(self, plan: Plan | None, device: str) -> Lease | dict[str, Resident]:
        """On this machine's CPU they are computed straight into one buffer."""
        keep = self.options.keep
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

    def _take_kept(
        self, keeps: Lease | dict[str, Resident], results: Results, completed: Completed
    ) -> None:
        if not isinstance(keeps, Lease):
            self._kept = keeps
            for name, kept in keeps.items():
                kept.spec, kept.home = results.specs[name], completed.worker.home
                kept.nbytes = kept.spec.nbytes
            return
        # Again, as other calls may have ended meanwhile.
        self._names.check_buffer_to_keep(self._owner, self.options.keep.values())
        offsets = results.kept or {}
        self._kept = {name: Resident(results.specs[name]) for name in offsets}
        self._admission.own_all(self._kept.values())
        places = dict(zip(self._kept.values(), offsets.values(), strict=True))
        self._admission.account.kept_buffers.add(keeps, places)

    def _format_left_to_a_cpu(
        self, body_format: Format, plan: Plan | None, size: int, device: str
    ) -> Format | None:
        """Encoding cannot give way to other users, so a CPU worker renders a GPU's long reply."""
        if plan is None or gpu_number(device) is None or size <= _RENDERED_ON_A_GPU:
            return None
        chosen = reply_format(self.options, body_format, plan)
        return chosen if chosen in (Format.JSON, Format.PARQUET) else None

    async def _plain_reply(
        self, gathered: "_Gathered", chosen: Format | None, device: str
    ) -> Reply:
        results, space = gathered.of[""]
        if chosen is None or results.text is not None:
            pieces: list[Piece] = [space.view()[results.text]] if results.text else []
        else:
            pieces = await self._frame(chosen, gathered.placed([""]))
        return Reply(chosen, pieces, device, self.io.timing)

    async def _batch_reply(
        self, body_format: Format, tensors: Mapping[str, HostTensor], device: str
    ) -> Reply:
        chosen = self.options.preference.choose(body_format, specs_of(tensors), shares_rows=False)
        if self.options.dry_run:
            return await self._dry_reply(specs_of(tensors), device)
        return Reply(chosen, await self._frame(chosen, tensors), device, self.io.timing)

    async def _dry_reply(self, specs: Specs, device: str) -> Reply:
        def described() -> bytes:
            found = {name: TensorDescription.of(each).model_dump() for name, each in specs.items()}
            return json.dumps(found).encode()

        text = await in_thread(described, len(specs) * BYTES_FOR_A_STEP)
        return Reply(Format.JSON, [text], device, self.io.timing)


def refuse_keep(options: CallOptions, where: str) -> None:
    if options.keep:
        detail = f"keep cannot be used in {where}; make a plain call for what is to be kept"
        raise Problem(Code.INVALID_PARAMETER, detail, "keep")


def _target_of(keeps: Lease | Mapping[str, Resident]) -> KeepTarget:
    if isinstance(keeps, Lease):
        return KeepTarget(keeps.number, {})
    return KeepTarget(None, {name: each.number for name, each in keeps.items()})


class _Gathered:
    """The items' results so far, which together are held to the limits of one call."""

    def __init__(self, max_bytes: int) -> None:
        self.of: dict[str, tuple[Results, Lease]] = {}
        self.last: Completed
        self._max_bytes, self._bytes, self._count = max_bytes, 0, 0

    def add(self, chunk: Chunk, completed: Completed, space: Lease) -> int:
        """Gives the number of items that are finished. One that has failed fails the call."""
        self.last = completed
        if isinstance(completed.outcome, Unpacked):
            return len(chunk.items)
        for item, results in zip(chunk.items, completed.outcome, strict=False):
            if isinstance(results, Problem):
                raise of_item(item, results)
            self.of[item] = results, space
            if not item:
                # The worker has held a plain call to those limits.
                break
            self._count += len(results.specs)
            check_result_count(self._count)
            self._bytes += sum([results.specs[name].nbytes for name in results.offsets])
            if self._bytes > self._max_bytes:
                Memory(self._max_bytes).require(self._bytes, what="the results of all items")
        return len(completed.outcome)

    def placed(self, items: Iterable[str]) -> dict[str, HostTensor]:
        """After a dry run they have specs but no place."""
        tensors = {}
        for item in items:
            results, space = self.of[item]
            for name, at in (results.offsets or dict.fromkeys(results.specs, 0)).items():
                tensors[in_item(item, name)] = HostTensor(results.specs[name], at, space)
        return tensors


def _room_for(results: Specs) -> int | None:
    end = 0
    for spec in results.values():
        if spec.open_axes:
            return None
        end = aligned(end) + spec.nbytes
    return end

"""Finds gather, multiply and segment sum in a row, and makes them one step.

That step never makes the edges x features tensor. The steps that it replaces stay in the list, and
are dropped later unless something else reads them.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from app.engine.graph import Number, Slot, Source
from app.engine.instructions import Instruction, spec_of
from app.ops.messages import POOLED_MESSAGES, fits
from app.tensors import TensorSpec, is_float

_Specs = Mapping[Slot, TensorSpec]


def fused(steps: list[Instruction], specs: _Specs, outputs: Collection[Slot]) -> list[Instruction]:
    makers: dict[Source, Instruction] = {Slot(step.name, "out"): step for step in steps}
    readers = Counter([*outputs, *(slot for step in steps for slot in step.reads)])

    def fuse(pool: Instruction) -> Instruction:
        if not _is_segment_sum(pool):
            return pool
        messages = pool.inputs["x"]
        maker = makers.get(messages)
        if maker is None or not isinstance(messages, Slot) or readers[messages] > 1:
            return pool
        pairs = [(messages, Number("1"))]
        if maker.op.name == "multiply":
            a, b = maker.inputs["a"], maker.inputs["b"]
            pairs = [(a, b), (b, a)]  # type: ignore[list-item]
        for sent, weight in pairs:
            gather = makers.get(sent)
            if gather and (joined := _joined(gather, weight, pool, specs)):
                return joined
        return pool

    return [fuse(step) for step in steps]


def _is_segment_sum(step: Instruction) -> bool:
    params = step.params
    return step.op.name == "segment_reduce" and params["reduce"] == "sum" and not params["compact"]


def _joined(
    gather: Instruction, weight: Source, pool: Instruction, specs: _Specs
) -> Instruction | None:
    if gather.op.name not in ("gather", "take") or gather.params.get("ignore_index") is not None:
        return None
    inputs = {**gather.inputs, "weight": weight, "segment_ids": pool.inputs["segment_ids"]}
    own = {name: spec_of(source, specs) for name, source in inputs.items()}
    x = own["x"]
    picks_rows = x.rank and gather.params["axis"] % x.rank == 0 and own["index"].rank == 1
    if not (picks_rows and is_float(x.dtype)) or x.open_axes not in ((), (0,)):
        return None
    own["x"], own["weight"] = TensorSpec(x.dtype, x.shape), own["weight"]._replace(dtype=x.dtype)
    sent, messages = specs[Slot(gather.name, "out")], spec_of(pool.inputs["x"], specs)
    if any(spec.open_axes for spec in own.values()) or messages != sent or not fits(own):
        return None
    params = {"num_segments": pool.params["num_segments"]}
    blame = {**pool.blame, "index": gather.blame[None]}
    return replace(pool, op=POOLED_MESSAGES, params=params, inputs=inputs, rule=None, blame=blame)

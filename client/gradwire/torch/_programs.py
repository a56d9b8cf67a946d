"""Cutting a graph into programs: what is computed once for a data set, and what is saved."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gradwire.torch._rows import Builder
from gradwire.torch._steps import INPUT, RANDOM_OPS, RESULT, Step, upstream, written
from gradwire.torch._workspace import Input, Kept, Source, Workspace

# Below this many elements, a second request costs more than it saves.
WORTH_PREPARING = 1 << 13
_POOLING = ("segment_reduce", "scatter")


def source_of(
    outputs: Mapping[str, Step], prepared: Collection[Step] = (), saved: Collection[Step] = ()
) -> Source:
    """The steps that are `prepared` or `saved` are read from inputs: see `stand_in_for`."""
    inputs, steps = [], []
    for step in upstream(outputs.values(), prepared):
        if step in prepared and _is_a_size(step):
            inputs.append(stand_in_for(step))
            steps.append(_step(step.name, "size", {"x": inputs[-1]}, axis=0))
        elif step in prepared or step.op == INPUT:
            inputs.append(step.name)
        elif step in saved:
            inputs.append(stand_in_for(step))
            steps.append(written(step) | {"name": f"{step.name}.again"})
            steps.append(
                _step(step.name, "saved", {"x": f"{step.name}.again", "value": inputs[-1]})
            )
        elif step.op != RESULT:
            steps.append(written(step))
    named = {name: step.name for name, step in outputs.items()}
    return Source({"inputs": inputs, "steps": steps, "outputs": named})


def _step(name: str, op: str, inputs: Mapping[str, str], **params: Any) -> dict[str, Any]:
    return {"name": name, "op": op, "inputs": inputs, "params": params}


def stand_in_for(step: Step) -> str:
    """The input with a saved value, or for a size `n` an empty tensor of shape (n, 0)."""
    return f"{step.name}.given"


def _is_a_size(step: Step) -> bool:
    return step.rank is None and step.dtype == torch.int64


def worth_saving(outputs: Collection[Step]) -> list[Step]:
    """Products and pooled rows. What has a row for each edge is cheaper to compute again."""
    steps = upstream(outputs)
    on_edges, costly = set[Step](), list[Step]()
    for step in steps:
        # An embedding has a row for each node.
        takes = step.op == "take" and not step.inputs["x"].name.startswith("model.")
        gathers = takes or not on_edges.isdisjoint(step.operands)
        if gathers and step.op not in _POOLING and step.dtype.is_floating_point:
            on_edges.add(step)
        elif step.op in ("matmul", *_POOLING) and step.dtype.is_floating_point:
            costly.append(step)
    return [step for step in costly if step.rank != 1 and step not in outputs]


class Preparation:
    """The vectors and sizes that follow from the graph alone, such as its edges with self loops.

    They are computed once and stay on the server, which then also sorts each index only once.
    """

    def __init__(self, builder: Builder, ends: Iterable[Step], constant: Iterable[Step]) -> None:
        """`constant` are the inputs that need no gradient and may stay from call to call."""
        steps = upstream(ends := list(ends))
        # Features are left out, as they may change while the graph stays.
        from_data = {x for x in constant if x.rank == 1 or not x.dtype.is_floating_point}
        self._sizes = [s for s in steps if s.op == "size" and s.inputs["x"].op == INPUT]
        fixed = {*from_data, *self._sizes}
        # A gradient needs all the steps that lead to it from its `wrt`.
        moving = {step.inputs["wrt"] for step in steps if step.op == "grad"}
        for step in steps:
            if step in moving:
                continue
            reads = [*step.operands, *step.sizes]
            if (
                step not in fixed
                and step.op not in (INPUT, "grad", *RANDOM_OPS)
                and _is_known(step, fixed)
            ):
                fixed.add(step)
                if not from_data.isdisjoint(reads):
                    from_data.add(step)

        # The ends of a slice or a range may be negative.
        sizes = {size for s in steps if s.op not in ("slice", "arange") for size in s.sizes}
        cuts = {s for s in from_data if (s in sizes and _is_a_size(s)) or _is_worth_keeping(s)}
        self.steps = [step for step in upstream(ends, cuts) if step in cuts]
        self._names = [stand_in_for(s) if _is_a_size(s) else s.name for s in self.steps]
        made = [builder.full([s, 0], 0, torch.bool) if _is_a_size(s) else s for s in self.steps]
        outputs = {f"out.{place}": step for place, step in enumerate(made)}
        self._source = source_of(outputs, prepared=self._sizes)
        needed = upstream(made, self._sizes)
        self._reads = [step.name for step in needed if step.op == INPUT]
        self._sizes = [step for step in self._sizes if step in needed]

    def pays_for(self, inputs: Mapping[str, Any]) -> bool:
        """It goes by sizes alone, so that the same call always gives the same bits."""
        return sum(inputs[name].tensor.numel() for name in self._reads) >= WORTH_PREPARING

    def results(
        self, workspace: Workspace, inputs: Mapping[str, Any], shapes: Mapping[str, torch.Size]
    ) -> dict[str, Kept]:
        """By the inputs that they are. They are computed unless the server has them."""
        read: dict[str, Input] = {name: inputs[name] for name in self._reads}
        sizes = {stand_in_for(step): _size_in(shapes, step) for step in self._sizes}
        content = (self._source.digest, *(x.digest for x in read.values()), *sizes.values())
        kept = {
            output: workspace.kept((content, output), (self._source.digest, output))
            for output in self._source.document["outputs"]
        }
        if not all(each.present for each in kept.values()):
            empties = {name: np.empty((size, 0), bool) for name, size in sizes.items()}
            workspace.call(self._source, read | empties, {}, kept)
        return dict(zip(self._names, kept.values(), strict=True))


def _is_known(step: Step, fixed: set[Step]) -> bool:
    has_a_variable = any(isinstance(x, str) for x in step.inputs.values())
    return not has_a_variable and fixed.issuperset([*step.operands, *step.sizes])


def _is_worth_keeping(step: Step) -> bool:
    return step.rank == 1 and step.op not in (INPUT, "full", "broadcast_to")


def _size_in(shapes: Mapping[str, torch.Size], size: Step) -> int:
    shape = shapes[size.inputs["x"].name]
    return int(shape[size.params["axis"]] if "axis" in size.params else shape.numel())

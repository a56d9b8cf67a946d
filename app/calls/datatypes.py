"""The Open Inference Protocol gives a tensor one datatype, where ours take many: the usual one."""

from typing import NamedTuple

from app.engine import Program
from app.engine.program import Slot
from app.formats.inference.datatypes import DATATYPES
from app.ops.record import Input
from app.tensors import BOOL

VALUES, _INDICES = DATATYPES["float32"], DATATYPES["int64"]


class Datatypes(NamedTuple):
    inputs: dict[str, str]
    outputs: dict[str, str]


def usual_datatype(tensor: Input) -> str:
    if not tensor.is_integral:
        return VALUES
    return DATATYPES[BOOL] if BOOL in tensor.dtypes else _INDICES


def result_datatype(result: str) -> str:
    """The results named `out_…` are indices, ids and counts."""
    return _INDICES if result.startswith("out_") else VALUES


def usual_datatypes(program: Program) -> Datatypes:
    known = {Slot("", name): VALUES for name in program.inputs}
    for step in program.steps:
        for name, given in step.inputs.items():
            if isinstance(given, Slot) and not given.step and known[given] == VALUES:
                known[given] = usual_datatype(step.op.tensors[name])
        if step.op.result_dtype:
            known[Slot(step.name, step.op.results[0])] = DATATYPES[step.op.result_dtype]
    return Datatypes(
        {name: known[Slot("", name)] for name in program.inputs},
        {n: known.get(slot) or result_datatype(slot.name) for n, slot in program.outputs.items()},
    )

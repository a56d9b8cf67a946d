"""Describes an op or a program as a model of the Open Inference Protocol."""

from typing import NamedTuple

from app.calls.options import Callee
from app.calls.programs import Program
from app.engine.program import op_of_step
from app.formats.inference.datatypes import DATATYPES
from app.ops.record import Input, Op, Role, gradient_of
from app.schemas.models import (
    InputConfig,
    ModelConfiguration,
    ModelMetadata,
    OutputConfig,
    ParameterConfig,
    TensorMetadata,
)
from app.tensors import BOOL

# The protocol gives a tensor one datatype and rank, where ours take many. These are the usual.
_VALUES, _INDICES = DATATYPES["float32"], DATATYPES["int64"]


class _Signature(NamedTuple):
    # Each one's datatype, by its name.
    required: dict[str, str]
    optional: dict[str, str]
    outputs: dict[str, str]
    # Each one's default, as a request would spell it.
    parameters: dict[str, str]


def _usual_datatype(tensor: Input) -> str:
    if not tensor.is_integral:
        return _VALUES
    return DATATYPES[BOOL] if BOOL in tensor.dtypes else _INDICES


def _result_datatype(result: str) -> str:
    """The results named `out_…` are indices, ids and counts."""
    return _INDICES if result.startswith("out_") else _VALUES


def _spelled(default: object) -> str:
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else str(default).lower()


def _of_op(op: Op) -> _Signature:
    # Generic tools send every input that is listed, and a tangent would double their work.
    tensors = [each for each in op.tensors.values() if each.name not in op.tangents]
    inputs = op.for_inputs(op.tensors).inputs
    values = [each.name for each in inputs if op.differentiable and each.role is Role.VALUE]
    results = {name: _result_datatype(name) for name in (*op.results, *map(gradient_of, values))}
    return _Signature(
        {each.name: _usual_datatype(each) for each in tensors if each.required},
        {each.name: _usual_datatype(each) for each in tensors if not each.required},
        results | ({"out": DATATYPES[op.result_dtype]} if op.result_dtype else {}),
        {name: _spelled(default) for name, default in op.defaults.items()},
    )


def _of_program(program: Program) -> _Signature:
    source = program.source
    inputs = dict.fromkeys(source.inputs, _VALUES)
    fixed: dict[str, str] = {}
    for step in source.steps:
        op = op_of_step(step.op).for_inputs(step.inputs)
        if op.result_dtype:
            fixed[step.name] = DATATYPES[op.result_dtype]
        for name, given in step.inputs.items():
            if inputs.get(given) == _VALUES:
                inputs[given] = _usual_datatype(op.tensors[name])
    outputs = {
        name: inputs.get(target) or fixed.get(target) or _result_datatype(target.partition(".")[2])
        for name, target in source.outputs.items()
    }

    def gradients(tensors: dict[str, str]) -> dict[str, str]:
        return {gradient_of(name): _VALUES for name in tensors if tensors[name] == _VALUES}

    variables = dict.fromkeys(program.variables, "") | program.defaults.variables
    required = {name: each for name, each in inputs.items() if name not in program.defaults.inputs}
    optional = {name: each for name, each in inputs.items() if name not in required}
    return _Signature(
        required, optional | gradients(outputs), outputs | gradients(inputs), variables
    )


def _signature(callee: Callee) -> _Signature:
    return _of_op(callee) if isinstance(callee, Op) else _of_program(callee)


def metadata_of(name: str, callee: Callee) -> ModelMetadata:
    required, optional, outputs, _ = _signature(callee)
    return ModelMetadata(
        name=name,
        inputs=[TensorMetadata(name=n, datatype=t) for n, t in (required | optional).items()],
        outputs=[TensorMetadata(name=n, datatype=t) for n, t in outputs.items()],
    )


def configuration_of(name: str, callee: Callee) -> ModelConfiguration:
    required, optional, outputs, parameters = _signature(callee)
    return ModelConfiguration(
        name=name,
        input=[
            InputConfig(name=n, data_type=f"TYPE_{t}", optional=n in optional)
            for n, t in (required | optional).items()
        ],
        output=[OutputConfig(name=n, data_type=f"TYPE_{t}") for n, t in outputs.items()],
        parameters={n: ParameterConfig(string_value=text) for n, text in parameters.items()},
    )

"""Describes an op or a program as a model of the Open Inference Protocol."""

from typing import NamedTuple

from app.calls.datatypes import VALUES, result_datatype, usual_datatype
from app.calls.options import Callee
from app.calls.programs import Program
from app.formats.inference.datatypes import DATATYPES
from app.ops.record import Op, Role, gradient_of
from app.schemas.models import (
    InputConfig,
    ModelConfiguration,
    ModelMetadata,
    OutputConfig,
    ParameterConfig,
    TensorMetadata,
)


class _Signature(NamedTuple):
    # Each one's datatype, by its name.
    required: dict[str, str]
    optional: dict[str, str]
    outputs: dict[str, str]
    # Each one's default, as a request would spell it.
    parameters: dict[str, str]


def _spelled(default: object) -> str:
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else str(default).lower()


def _of_op(op: Op) -> _Signature:
    # Generic tools send every input that is listed, and a tangent would double their work.
    tensors = [each for each in op.tensors.values() if each.name not in op.tangents]
    inputs = op.for_inputs(op.tensors).inputs
    values = [each.name for each in inputs if op.differentiable and each.role is Role.VALUE]
    results = {name: result_datatype(name) for name in (*op.results, *map(gradient_of, values))}
    return _Signature(
        {each.name: usual_datatype(each) for each in tensors if each.required},
        {each.name: usual_datatype(each) for each in tensors if not each.required},
        results | ({"out": DATATYPES[op.result_dtype]} if op.result_dtype else {}),
        {name: _spelled(default) for name, default in op.defaults.items()},
    )


def _of_program(program: Program) -> _Signature:
    inputs, outputs = program.datatypes

    def gradients(tensors: dict[str, str]) -> dict[str, str]:
        return {gradient_of(name): VALUES for name in tensors if tensors[name] == VALUES}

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

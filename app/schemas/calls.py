"""The checks of a call. The front process runs them on headers, and a worker on what it unpacks."""

from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, create_model

from app.engine import Call, Plan, plan
from app.errors import Code, Problem
from app.formats.common import Selection
from app.formats.reply import Format, Wish
from app.memory import Memory
from app.ops import find_op
from app.ops.record import Op, Role, Specs
from app.schemas.query import CallQuery
from app.settings import Limits
from app.tensors import MAX_RANK, TensorSpec, name_of


class TensorDescription(BaseModel):
    dtype: str
    shape: list[NonNegativeInt | None] = Field(description="null: a size that the data decides.")

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorDescription":
        return cls(dtype=name_of(spec.dtype), shape=list(spec.sizes))


class Order(NamedTuple):
    """All that a caller asked for, beside the tensors."""

    call: Call
    selection: Selection
    wish: Wish
    device: str
    dry_run: bool

    @classmethod
    def of(cls, op: Op, query: CallQuery, accepted: Format | None) -> "Order":
        params = {name: getattr(query, name) for name in op.defaults}
        return cls(
            Call(op.name, params, query.outputs),
            _selection(op.name)._replace(columns=query.columns),
            Wish(query.format, accepted),
            query.device,
            query.dry_run,
        )


@cache
def _selection(op_name: str) -> Selection:
    op = find_op(op_name)
    integral = frozenset(name for name, each in op.tensors.items() if each.role is Role.INDEX)
    return Selection(tuple(each.name for each in op.inputs), tuple(op.tensors), integral)


@cache
def inputs_model(op_name: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, each in find_op(op_name).tensors.items():
        dtypes: Any = Literal.__getitem__(each.dtypes)
        description = create_model(
            f"{op_name}_{name}",
            dtype=(dtypes, ...),
            shape=(tuple[NonNegativeInt, ...], Field(max_length=MAX_RANK)),
        )
        fields[name] = (description, ... if each.required else None)
    return create_model(f"{op_name}_inputs", __config__=ConfigDict(extra="forbid"), **fields)


def _check_inputs(op: Op, specs: Specs) -> None:
    described = {name: {"dtype": name_of(s.dtype), "shape": s.shape} for name, s in specs.items()}
    try:
        inputs_model(op.name).model_validate(described)
        return
    except ValidationError as error:
        fault = error.errors()[0]
    name = str(fault["loc"][0])
    if fault["type"] == "missing":
        needed = ", ".join(each.name for each in op.inputs)
        detail = (
            f"{name} is missing: {op.name} needs {needed}, and got {', '.join(specs) or 'nothing'}"
        )
        raise Problem(Code.MISSING_TENSOR, detail, name)
    if fault["loc"][1:] == ("dtype",):
        detail = (
            f"{name} is {fault['input']}, but must be one of {', '.join(op.tensors[name].dtypes)}"
        )
        raise Problem(Code.INVALID_DTYPE, detail, name)
    raise Problem(Code.INVALID_SHAPE, f"{name}: {fault['msg']}", name)


def check(order: Order, request: Format, specs: Specs, limits: Limits) -> tuple[Plan, Format]:
    """The call's plan and its reply's format."""
    _check_inputs(find_op(order.call.op), specs)
    planned = plan(order.call, specs)
    if not order.dry_run:
        budget = Memory(limits.max_call_bytes)
        for name, spec in planned.results.items():
            budget.charge(spec.shape, spec.dtype, name)
    return planned, order.wish.settle(request, planned.results, planned.shares_rows)

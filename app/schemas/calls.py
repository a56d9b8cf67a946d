"""The checks of a call. The front process runs them on headers, and a worker on what it unpacks."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt

from app.engine import Call, Plan, plan
from app.engine.differentiate import Stop
from app.errors import Code, Problem, excerpt
from app.formats.common import Selection, in_item, item_of, listed
from app.formats.reply import Format, Wish
from app.memory import Memory
from app.ops import find_op
from app.ops.record import Op, Specs, gradient_of, tangent_of
from app.schemas.names import check_name
from app.schemas.programs import Program
from app.schemas.query import CallQuery, parse_query, query_model
from app.settings import Limits
from app.tensors import TensorSpec, name_of

MAX_BATCH_ITEMS = 1 << 14
# The front process describes each tensor of a reply.
MAX_BATCH_RESULTS = 1 << 18
_MOST_CACHED = 256

Callee = Op | Program
Thing = TypeVar("Thing")
_Pairs = tuple[tuple[str, TensorSpec], ...]


class TensorDescription(BaseModel):
    dtype: str
    shape: list[NonNegativeInt | None] = Field(description="null: a size that the data decides.")

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorDescription":
        return cls(dtype=name_of(spec.dtype), shape=list(spec.sizes))


@dataclass(frozen=True, eq=False)
class Order:
    """All that a caller asked for, beside the tensors.

    An op's order is made once for each query, so what follows from it is cached by its identity.
    A program's is not: it would keep a large graph alive.
    """

    call: Call
    selection: Selection
    wish: Wish
    device: str
    dry_run: bool
    timeout: float | None
    # Input -> resident tensor, and result -> the name to keep it under.
    use: Mapping[str, str]
    keep: Mapping[str, str]
    ttl: float | None

    @classmethod
    def of(cls, callee: Callee, given: Mapping[str, str], accepted: Format | None) -> "Order":
        """`given` is the query. Callers must not change the order."""
        make = _order_of_an_op if isinstance(callee, Op) else _order
        return make(callee, tuple(given.items()), accepted)

    @property
    def is_of_an_op(self) -> bool:
        return isinstance(self.call.target, str)

    def on(self, device: str) -> "Order":
        if device == self.device:
            return self
        return (_replaced if self.is_of_an_op else replace)(self, device=device)

    @property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_unpickled, (self._pickled,)) if self.is_of_an_op else (Order, self._fields)


_replaced: Callable[..., Order] = lru_cache(maxsize=_MOST_CACHED)(replace)


@lru_cache(maxsize=_MOST_CACHED)
def _unpickled(pickled: bytes) -> Order:
    return Order(*pickle.loads(pickled))


def _order(callee: Callee, pairs: tuple[tuple[str, str], ...], accepted: Format | None) -> Order:
    given = dict(pairs)
    if isinstance(callee, Op):
        query = parse_query(query_model(callee.name), given, callee.name)
        call = Call(callee.name, {name: getattr(query, name) for name in callee.defaults})
    else:
        values = {name: given.pop(name) for name in callee.variables if name in given}
        query = parse_query(CallQuery, given, callee.name, callee.variables)
        call = callee.bound(values)
    use, keep, selection = query.use or {}, query.keep or {}, selection_of(callee)
    _check_residents(query, selection)
    positional = tuple(name for name in selection.positional if name not in use)
    return Order(
        call._replace(outputs=query.outputs, kept=tuple(keep), debug=query.debug),
        selection._replace(positional=positional, columns=query.columns),
        Wish(query.format, accepted),
        query.device, query.dry_run, query.timeout, use, keep, query.ttl,
    )  # fmt: skip


_order_of_an_op = lru_cache(maxsize=_MOST_CACHED)(_order)


def selection_of(callee: Callee) -> Selection:
    if isinstance(callee, Program):
        inputs = tuple(callee.source.inputs)
        seeds = map(gradient_of, callee.source.outputs)
        known = (*inputs, *seeds)
        return Selection(inputs, (*known, *map(tangent_of, known)), callee.integral_inputs)
    integral = frozenset(name for name, each in callee.tensors.items() if each.is_integral)
    positional, numbered = tuple(each.name for each in callee.inputs), callee.numbered
    return Selection(
        positional, tuple(callee.tensors), integral, numbered=numbered.name if numbered else None
    )


def _check_residents(query: CallQuery, selection: Selection) -> None:
    for name in query.use or ():
        if not selection.takes(name):
            known = selection.known or ()
            detail = f"use names {excerpt(name)}, but this call takes {', '.join(known)}"
            raise Problem(Code.UNKNOWN_TENSOR, detail, name[:80])
    names = [check_name(name, "a tensor", "keep") for name in (query.keep or {}).values()]
    if len(set(names)) < len(names):
        raise Problem(Code.INVALID_PARAMETER, "keep gives one name to two tensors", "keep")
    if query.ttl is not None and not names:
        raise Problem(Code.INVALID_PARAMETER, "ttl is for what keep makes; keep is missing", "ttl")


def joined(from_body: Mapping[str, Thing], residents: Mapping[str, Thing]) -> dict[str, Thing]:
    for name in residents:
        if name in from_body:
            detail = f"{name} is in the body and in use=; give it once"
            raise Problem(Code.DUPLICATE_TENSOR, detail, name)
    return {**from_body, **residents}


class Items(NamedTuple, Generic[Thing]):
    shared: dict[str, Thing]
    # In the order of their numbers. A plain call has the one item "".
    own: dict[str, dict[str, Thing]]

    def of(self, item: str) -> dict[str, Thing]:
        return self.shared | self.own[item]


def items_of(tensors: Mapping[str, Thing]) -> Items[Thing]:
    items: dict[str, dict[str, Thing]] = {}
    for whole, tensor in tensors.items():
        item, name = item_of(whole)
        items.setdefault(item, {})[name] = tensor
    shared = items.pop("", {})
    if len(items) > MAX_BATCH_ITEMS:
        detail = f"the batch has {len(items)} items, but the limit is {MAX_BATCH_ITEMS}"
        raise Problem(Code.BATCH_TOO_LARGE, detail)
    numbered = sorted(items, key=lambda item: (len(item), item))
    return Items(shared, {item: items[item] for item in numbered} or {"": {}})


def check_result_count(count: int) -> None:
    if count > MAX_BATCH_RESULTS:
        detail = f"the items have {count} results or more, but the limit is {MAX_BATCH_RESULTS}"
        raise Problem(Code.BATCH_TOO_LARGE, f"{detail}; send fewer, or pick some with outputs=")


def of_item(item: str, problem: Problem) -> Problem:
    if not item:
        return problem
    return Problem(problem.code, f"item {item}: {problem}", in_item(item, problem.field or ""))


def _check_inputs(op_name: str, pairs: _Pairs) -> None:
    specs = dict(pairs)
    op = find_op(op_name).for_inputs(specs)
    if missing := op.missing_from(specs):
        detail = f"{missing} is missing: {op.name} needs {op.needs}, and got {listed(specs)}"
        raise Problem(Code.MISSING_TENSOR, detail, missing)
    for name, each in op.tensors.items():
        if name in specs and (dtype := name_of(specs[name].dtype)) not in each.dtypes:
            detail = f"{name} is {dtype}, but must be one of {', '.join(each.dtypes)}"
            raise Problem(Code.INVALID_DTYPE, detail, name)


def checked_plan(order: Order, specs: Specs, limits: Limits, stop: Stop) -> Plan:
    """For one item. `stop` may raise, to end the planning of a long program."""
    if order.is_of_an_op:
        return _plan_of_an_op(order, tuple(specs.items()), limits.max_call_bytes)
    return _checked_plan(order, tuple(specs.items()), limits.max_call_bytes, stop)


def _checked_plan(order: Order, specs: _Pairs, max_bytes: int, stop: Stop = lambda: None) -> Plan:
    if isinstance(order.call.target, str):
        _check_inputs(order.call.target, specs)
    planned = plan(order.call, dict(specs), stop)
    if not order.dry_run:
        budget = Memory(max_bytes)
        for name, spec in planned.results.items():
            budget.charge(spec.shape, spec.dtype, name)
    return planned


_plan_of_an_op = lru_cache(maxsize=4 * _MOST_CACHED)(_checked_plan)


def reply_format(order: Order, request: Format, planned: Plan) -> Format | None:
    """None if all is kept, and nothing is left to return."""
    if not planned.returned:
        return None
    return order.wish.settle(request, planned.returned, planned.shares_rows)

"""The checks of a call. The front process runs them on headers, and a worker on what it unpacks."""

import pickle
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt

from app import engine
from app.cache import WeighedCache
from app.engine import Call, Plan, plan
from app.engine.differentiate import Stop
from app.errors import Code, Problem, excerpt
from app.formats.common import Selection, in_item, item_of, listed
from app.formats.reply import Format, Wish
from app.memory import Memory
from app.ops import find_op
from app.ops.record import Op, Params, Specs, gradient_of, tangent_of
from app.schemas.names import check_name
from app.schemas.patterns import Kinds, expanded_names, expanded_pairs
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
    A program's is a copy of a cached one, which lacks only the program and its arguments.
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
        if isinstance(callee, Op):
            return _order_of_an_op(callee, tuple(given.items()), accepted)
        pairs = tuple([pair for pair in given.items() if pair[0] not in callee.variables])
        if (form := _FORMS.get(key := (callee.digest, pairs, accepted))) is None:
            form = _order(callee, pairs, accepted)
            size = len(form._pickled) + sum(len(value) for _, value in pairs)
            _FORMS.put(key, form, size + _FORM_BYTES)
        call = callee.bound(given)
        return form._with(call=form.call._replace(target=call.target, arguments=call.arguments))

    @property
    def is_of_an_op(self) -> bool:
        return isinstance(self.call.target, str)

    def on(self, device: str) -> "Order":
        if device == self.device:
            return self
        return _replaced(self, device=device) if self.is_of_an_op else self._with(device=device)

    def abridged(self) -> "Order":
        """For a worker: with the program's digest in place of the program."""
        program: Any = self.call.target
        return self._with(call=self.call._replace(target=program.digest))

    def completed(self, programs: WeighedCache[engine.Program]) -> "Order | None":
        """With its program, which it adds to `programs` or else finds there, if it can."""
        if isinstance(target := self.call.target, engine.Program):
            programs.put(target.digest, target, len(target.text))
            return self
        found = programs.get(target)
        return None if found is None else self._with(call=self.call._replace(target=found))

    def _with(self, **changes: Any) -> "Order":
        """Unlike `replace`, it keeps what has been pickled."""
        order = object.__new__(Order)
        order.__dict__.update(self.__dict__, **changes)
        return order

    @property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self._fields)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_of_an_op:
            return _unpickled, (self._pickled,)
        return _filled_in, (self._pickled, self.call.target, self.call.arguments, self.device)


# The orders of programs, less what each call fills in, by the length of their pickles.
_FORMS: WeighedCache[Order] = WeighedCache(1 << 23)
_FORM_BYTES = 1024

_replaced: Callable[..., Order] = lru_cache(maxsize=_MOST_CACHED)(replace)


@lru_cache(maxsize=_MOST_CACHED)
def _unpickled(pickled: bytes) -> Order:
    return Order(*pickle.loads(pickled))


def _filled_in(pickled: bytes, target: Any, arguments: Params, device: str) -> Order:
    if (form := _FORMS.get(pickled)) is None:
        form = Order(*pickle.loads(pickled))._with(_pickled=pickled)
        _FORMS.put(pickled, form, len(pickled) + _FORM_BYTES)
    return form._with(call=form.call._replace(target=target, arguments=arguments), device=device)


def _order(callee: Callee, pairs: tuple[tuple[str, str], ...], accepted: Format | None) -> Order:
    given = dict(pairs)
    if isinstance(callee, Op):
        query = parse_query(query_model(callee.name), given, callee.name)
        call = Call(callee.name, {name: getattr(query, name) for name in callee.defaults})
    else:
        query = parse_query(CallQuery, given, callee.name, callee.variables)
        call = Call("", {})
    selection, (taken, made) = selection_of(callee), _kinds_of(callee)
    use = expanded_pairs("use", query.use or {}, taken)
    keep = expanded_pairs("keep", query.keep or {}, (made[0], taken[0], *made[1:]))
    outputs = query.outputs and expanded_names("outputs", query.outputs, made)
    _check_residents(use, keep, query.ttl, selection)
    positional = tuple(name for name in selection.positional if name not in use)
    debug = None if query.dry_run else query.debug
    if isinstance(callee, Program):
        use = {**use, **callee.default_residents(use)}
    return Order(
        call._replace(outputs=outputs, kept=tuple(keep), debug=debug),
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


def _kinds_of(callee: Callee) -> tuple[Kinds, Kinds]:
    """The names that a call may take, and those that it may give."""

    def kinds(values: Collection[str], others: Collection[str]) -> Kinds:
        gradients = [*map(gradient_of, others)]
        return values, gradients, [*map(tangent_of, values)], [*map(tangent_of, gradients)]

    if isinstance(callee, Op):
        inputs, outputs = [each.name for each in callee.inputs], list(callee.results)
    else:
        inputs, outputs = callee.source.inputs, list(callee.source.outputs)
    return kinds(inputs, outputs), kinds(outputs, inputs)


def _check_residents(
    use: Mapping[str, str], keep: Mapping[str, str], ttl: float | None, selection: Selection
) -> None:
    known = dict.fromkeys(selection.known or ())
    for name in use:
        if name not in known and not selection.takes(name):
            detail = f"use names {excerpt(name)}, but this call takes {listed(known)}"
            raise Problem(Code.UNKNOWN_TENSOR, detail, name[:80])
    names = [check_name(name, "a tensor", "keep") for name in keep.values()]
    if len(set(names)) < len(names):
        raise Problem(Code.INVALID_PARAMETER, "keep gives one name to two tensors", "keep")
    if ttl is not None and not names:
        raise Problem(Code.INVALID_PARAMETER, "ttl is for what keep makes; keep is missing", "ttl")


def joined(from_body: Mapping[str, Thing], residents: Mapping[str, Thing]) -> dict[str, Thing]:
    for name in from_body:
        if name in residents:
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
    return _within(limits.max_call_bytes, order, plan(order.call, specs, stop))


@lru_cache(maxsize=4 * _MOST_CACHED)
def _plan_of_an_op(order: Order, specs: _Pairs, max_bytes: int) -> Plan:
    assert isinstance(order.call.target, str)
    _check_inputs(order.call.target, specs)
    return _within(max_bytes, order, plan(order.call, dict(specs)))


def _within(max_bytes: int, order: Order, planned: Plan) -> Plan:
    if not order.dry_run and planned.span > max_bytes:
        budget = Memory(max_bytes)
        for name, spec in planned.results.items():
            budget.charge(spec.shape, spec.dtype, name)
    return planned


def reply_format(order: Order, request: Format, planned: Plan) -> Format | None:
    """None if all is kept, and nothing is left to return."""
    if not planned.returned:
        return None
    return order.wish.settle(request, planned.returned, planned.shares_rows)

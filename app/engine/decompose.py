"""Turns a program's steps into primitives, by calling each op's `define` on symbolic values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from app.engine.differentiate import Stop, vjp
from app.engine.program import Argument, Slot, Source, Step, blamed
from app.errors import Code, Problem
from app.graph.core import Graph, Kind, Primitive, RuntimeScalar, Value, marked
from app.graph.sizes import Dim, Dims, Size, broadcast_shapes
from app.kernels.interface import Backend
from app.ops.checks import check_broadcast, stretched_like, wrong_shape
from app.ops.grad import GRAD
from app.ops.record import GRAD_OUT, Op, Parameter, Results, Role, Setting
from app.ops.sizes import SIZE, SIZE_ARITHMETIC, as_number, size_in
from app.tensors import (
    BOOL,
    BOOLEAN,
    FLOAT64,
    MAX_RANK,
    NUMBERS,
    STRING,
    Array,
    DType,
    at_least_float32,
    is_float,
    name_of,
)


class Decomposer:
    def __init__(
        self, graph: Graph, inputs: Mapping[str, Value], arguments: Mapping[str, Any],
        stop: Stop, differentiates: bool,
    ) -> None:  # fmt: skip
        """A number in `arguments` is given as its dtype, and a runtime one perhaps as its type.

        Unless it `differentiates`, a gradient is only a value of the right dtype and shape.
        """
        self.values = {Slot("", name): value for name, value in inputs.items()}
        # Of the last step: its results, and the dtype of its values.
        self.results, self.dtype = Results({}), FLOAT64
        self._graph, self._arguments, self._stop = graph, arguments, stop
        self._differentiates = differentiates
        # The steps that are computed from sizes and numbers alone. Each has no dtype of its own.
        self._numbers: set[Slot] = set()
        # For each pair of `of` and `grad_out`: all that it is differentiated by, and the gradients.
        self._leaves: dict[tuple[Source, str], list[Source]] = defaultdict(list)
        self._gradients: dict[tuple[Source, str], dict[Value, Value | None]] = {}

    def run(self, steps: Iterable[Step]) -> None:
        for step in (steps := list(steps)):
            if step.op is GRAD:
                self._leaves[_pass_of(step)].append(step.inputs["wrt"])
        leaves = {leaf for listed in self._leaves.values() for leaf in listed}
        for step in steps:
            self._stop()
            self._graph.origin = step
            try:
                self.results = self._grad(step) if step.op is GRAD else self._apply(step)
            except Problem as problem:
                raise blamed(problem, step) from None
            for name, value in self.results.values.items():
                slot = Slot(step.name, name)
                self.values[slot] = marked(value) if slot in leaves else value
                if self._graph.trail is not None:
                    self._graph.trail += [(step, each, None) for each in (value, self.values[slot])]
        self._graph.origin = None

    def value_of(self, slot: Slot) -> Value:
        if slot not in self.values:
            detail = f"with its parameters, step {slot.step} gives no {slot.name}"
            raise Problem(Code.INVALID_PROGRAM, detail, slot.step)
        return self.values[slot]

    def _apply(self, step: Step) -> Results:
        op = step.op
        slots = {name: s for name, s in step.inputs.items() if isinstance(s, Slot)}
        tensors = {name: self.value_of(s) for name, s in slots.items() if s not in self._numbers}
        params = {each.name: self._parameter(step, each) for each in op.parameters}
        if op is SIZE or (op.elementwise and slots and not tensors):
            self._numbers.add(Slot(step.name, "out"))
            if (size := self._size_from(step, params)) is not None:
                return Results({"out": as_number(self._graph, size)})
        elif not (op.elementwise or any(op.tensors[n].role is Role.VALUE for n in tensors)):
            tensors = {name: self.value_of(slot) for name, slot in slots.items()}
        dtype = _shared_dtype(op, tensors)
        if dtype == BOOLEAN and op.elementwise and BOOL not in op.inputs[-1].dtypes:
            # A mask that meets only numbers takes their dtype, as in `mask * 1.0`.
            dtype = np.result_type(*map(self._dtype_of, step.inputs.values()))
        self.dtype = dtype
        inputs = {n: self._input(step, n, dtype) for n in op.tensors if n in step.inputs}
        if not op.inputs:
            params["graph"] = self._graph
        if not op.elementwise:
            made = op.define(**inputs, **params)
            return made if isinstance(made, Results) else Results({op.results[0]: made})

        check_broadcast(inputs)
        if op.compares and is_float(dtype):
            out = op.define(**{name: x.astype(dtype) for name, x in inputs.items()}, **params)
        else:
            out = op.define(**{name: x.widened() for name, x in inputs.items()}, **params)
        assert isinstance(out, Value)
        shape: Dims = reduce(broadcast_shapes, [each.shape for each in inputs.values()])
        out = out.broadcast_to(shape)
        rows = [n for n, x in inputs.items() if x.rank == len(shape) and x.shape[:1] == shape[:1]]
        narrows = is_float(dtype) and is_float(out.dtype)
        return Results({"out": out.narrowed(dtype) if narrows else out}, tuple(rows))

    def _size_from(self, step: Step, params: Mapping[str, Any]) -> Dim | None:
        """Its result, if that is a size which follows from other sizes and whole numbers."""
        if step.op.name not in SIZE_ARITHMETIC:
            return None
        sizes = {
            name: size_in(self.value_of(source)) if isinstance(source, Slot) else source
            for name, source in step.inputs.items()
        }
        if not all(isinstance(size, int | Size) for size in sizes.values()):
            return None
        return SIZE_ARITHMETIC[step.op.name](**sizes, **params)

    def _parameter(self, step: Step, parameter: Parameter) -> Any:
        given = step.params[parameter.name]
        known = self._arguments[given.name] if isinstance(given, Argument) else given
        if parameter.at_runtime and known is not None:
            if isinstance(known, type):
                return Setting(self._graph, None, given.name, known)
            return Setting(self._graph, known, kind=type(known))
        if not step.sizes or known is None:
            return known
        items = [*known] if isinstance(known, tuple) else [known]
        for place in range(len(items)):
            if (slot := step.sizes.get((parameter.name, place))) is not None:
                items[place] = self._size(slot, parameter)
        return tuple(items) if isinstance(known, tuple) else items[0]

    def _size(self, slot: Slot, parameter: Parameter) -> Dim:
        """What "@n" stands for. Unless shapes decide it, it is read when the call runs."""
        value, name = self.value_of(slot), f"{parameter.name}, from @{slot},"
        if value.rank:
            raise wrong_shape(str(slot), value.shape, f"as {parameter.name} it must be one number")
        if name_of(value.dtype) not in NUMBERS:
            detail = f"{name} is {name_of(value.dtype)}, but must be a whole number"
            raise Problem(Code.INVALID_DTYPE, detail, parameter.name)
        if (size := size_in(value)) is None:
            size = self._graph.measure(_READ_SIZE, value.widened(), name=name)
        if size < parameter.minimum:
            detail = f"{name} is {size}, but must be at least {parameter.minimum}"
            raise Problem(Code.INVALID_PARAMETER, detail, parameter.name)
        return size

    def _input(self, step: Step, name: str, shared: DType) -> Value:
        source, record = step.inputs[name], step.op.tensors[name]
        own, compares = self._dtype_of(source), step.op.compares
        dtype = shared if record.role is Role.VALUE and (is_float(shared) or not compares) else own
        # A single number takes the dtype of the others, but a string does not.
        dtype = own if name_of(own) == STRING else dtype
        if name_of(dtype) not in record.dtypes:
            detail = f"{name} is {name_of(dtype)}, but must be one of {', '.join(record.dtypes)}"
            raise Problem(Code.INVALID_DTYPE, detail, name)
        if not isinstance(source, Slot):
            exact = () if is_float(dtype) else (_exactly, (name, dtype))
            if isinstance(source, Argument):
                return self._graph.number(
                    RuntimeScalar(source.name, *exact), at_least_float32(dtype)
                )
            number = _exactly(source, name, dtype) if exact else source
            return self._graph.number(number, at_least_float32(dtype))
        value = self.value_of(source)
        if value.rank > MAX_RANK:
            detail = f"{name} has {value.rank} dimensions, but the limit is {MAX_RANK}"
            raise Problem(Code.INVALID_SHAPE, detail, name)
        if own == dtype:
            return value
        if is_float(dtype) or own == BOOLEAN:
            return value.astype(at_least_float32(dtype))
        return self._graph.add(_EXACTLY, (value,), dtype, (), name=name, dtype=dtype)

    def _dtype_of(self, source: Source) -> DType:
        if isinstance(source, Slot):
            return self.value_of(source).dtype
        if isinstance(source, Argument):
            given: DType = self._arguments[source.name]
            return given
        return np.array(source).dtype

    def _grad(self, step: Step) -> Results:
        for name in ("of", "wrt"):
            if not isinstance(step.inputs[name], Slot):
                detail = f"{name} is a number, but must be an input or a step"
                raise Problem(Code.INVALID_PROGRAM, detail, name)
        given = {name: self._input(step, name, FLOAT64) for name in step.inputs}
        of, wrt, shared = given["of"], given["wrt"], _pass_of(step)
        seed = given[GRAD_OUT] if GRAD_OUT in given else self._graph.number(1, FLOAT64)
        seed = stretched_like(seed, of.shape, of.dtype, like="of")
        if self._differentiates and shared not in self._gradients:
            # A leaf that comes later than this step cannot lead to `of`.
            known = (
                self.values.get(each) for each in self._leaves[shared] if isinstance(each, Slot)
            )
            leaves = [each for each in known if each is not None and is_float(each.dtype)]
            gradients = vjp([(of, seed)], leaves, self._stop)
            self._gradients[shared] = dict(zip(leaves, gradients, strict=True))
        return Results({"out": derivative_like(wrt, self._gradients.get(shared, {}).get(wrt))})


def _pass_of(step: Step) -> tuple[Source, str]:
    return step.inputs["of"], repr(step.inputs.get(GRAD_OUT, 1))


def derivative_like(value: Value, derivative: Value | None) -> Value:
    if derivative is None:
        return value.graph.full(value.shape, 0, value.dtype)
    return derivative.narrowed(value.dtype)


def _shared_dtype(op: Op, tensors: Mapping[str, Value]) -> DType:
    """That of the values with axes. A single number takes it."""
    values = [n for n, each in op.tensors.items() if n in tensors and each.role is Role.VALUE]
    if op.elementwise:
        # As in NumPy, a mask is 0 or 1 in the dtype of the numbers beside it.
        values = [name for name in values if tensors[name].dtype != BOOLEAN] or values
    with_axes = [name for name in values if tensors[name].rank]
    if not with_axes:
        leading = [name for name in values if op.tensors[name].leads]
        floats = [name for name in values if is_float(tensors[name].dtype)]
        return next((tensors[name].dtype for name in (*leading, *floats, *values)), FLOAT64)
    leader, *others = with_axes
    for name in others:
        if tensors[name].dtype != tensors[leader].dtype:
            raise Problem(
                Code.INVALID_DTYPE,
                f"{name} is {name_of(tensors[name].dtype)} and {leader} is "
                f"{name_of(tensors[leader].dtype)}, but they must have one dtype",
                name,
            )
    return tensors[leader].dtype


def _exactly(number: float, name: str, dtype: DType) -> int:
    """For an integer dtype or bool. A number never wraps, and is never cut."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (least <= number <= most and number == math.floor(number)):
        detail = f"{name} is {number}, which the call's dtype, {name_of(dtype)}, cannot hold"
        raise Problem(Code.INVALID_VALUE, detail, name)
    return int(number)


def _converted_exactly(backend: Backend, x: Array, name: str, dtype: DType) -> Array:
    return backend.upload(np.array(_exactly(backend.fetch(x).item(), name, dtype), dtype))


_EXACTLY = Primitive("exactly", _converted_exactly, kind=Kind.RETURNS)


def _read_size(backend: Backend, x: Array, name: str) -> int:
    number = backend.fetch(x).item()
    if not (abs(number) < 1 << 63 and number == math.floor(number)):
        detail = f"{name} is {number}, but must be a whole number below 2^63"
        raise Problem(Code.INVALID_PARAMETER, detail)
    return int(number)


_READ_SIZE = Primitive("read_size", _read_size, kind=Kind.MEASURES)

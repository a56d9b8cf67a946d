"""Describes a fused set of row-wise nodes as a loop, which a back end can render."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from app.engine.program import blamed
from app.engine.rowwise import (
    EXTREMES,
    index_key,
    is_free,
    is_free_in_rows,
    reduces_rows,
    row_operands,
    rows_of,
)
from app.engine.simplify import replacement
from app.errors import Problem
from app.graph.core import ELEMENTWISE, NARROW, RESHAPE, Node, Primitive, Value
from app.graph.indexing import GATHER, SCATTER
from app.graph.indices import as_int64, check_index
from app.graph.layout import CONCAT, SLICE, TRANSPOSE, converted
from app.graph.products import PRODUCT as MATRIX_PRODUCT
from app.graph.segments import CHECKED_IDS
from app.graph.sizes import fixed
from app.graph.totals import TOTAL
from app.kernels.interface import FusingBackend, OutOfRange
from app.kernels.loops import OWN, PRODUCT, REARRANGE, SHARED, SUM, ZERO, Index, Loop, RowTerm, Sink
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, word_of
from app.tensors import UINT64, Array, Shape, at_least_float32, name_of


def _run(
    backend: FusingBackend, *arrays: Any, kernel: Loop, rows: int, constants: tuple[int, ...],
    sizes: Shape, steps: Sequence[Any], flipped: Sequence[bool],
) -> None:  # fmt: skip
    """The arrays are the indices, the inputs and the outputs. `steps` answer for the indices."""
    first, last = len(sizes), len(sizes) + len(flipped)

    def check(only_unsigned: bool) -> None:
        for index, size, padded, step in zip(arrays, sizes, kernel.padded, steps, strict=False):
            try:
                if not padded and (index.dtype == UINT64 or not only_unsigned):
                    check_index(backend, index, size, 0)
            except Problem as problem:
                raise blamed(problem, step) from None

    check(only_unsigned=True)
    indices = [Index(as_int64(backend, x), size) for x, size in zip(arrays, sizes, strict=False)]
    inputs = [
        converted(backend, x.T, x.dtype) if flip else x
        for x, flip in zip(arrays[first:last], flipped, strict=True)
    ]
    try:
        backend.loop(kernel, rows, constants, indices, inputs, arrays[last:])
    except OutOfRange:
        check(only_unsigned=False)
        raise


LOOP = Primitive("loop", _run)


def loop_of(body: list[Node], outputs: list[Node], stored: Collection[Value]) -> Node:
    """The nodes are in order. All scatters among them go by one index."""
    lowering = _Lowering(body)
    sinks = tuple(lowering.sink(node, stored) for node in outputs)
    results = [
        value
        for node, sink in zip(outputs, sinks, strict=True)
        for value in node.results[: 1 + sink.counts_ties]
    ]
    users = list(lowering.indices.values())
    params = {
        "kernel": Loop(tuple(lowering.terms), sinks, tuple(key[2] for key in lowering.indices)),
        "rows": rows_of(outputs[0]),
        "constants": tuple(lowering.constants),
        "sizes": tuple(key[1] for key in lowering.indices),
        "steps": [node.origin for node in users],
        "flipped": [flip for _, flip in lowering.inputs],
    }
    operands = [*(node.operand(1) for node in users), *(value for value, _ in lowering.inputs)]
    return replacement(outputs[-1], LOOP, operands, results, params)


def _features(value: Value, in_rows: bool = True) -> Shape:
    return tuple(map(fixed, value.shape[in_rows:]))


def _places(shape: Shape, start: int = 0) -> Array:
    return start + np.arange(math.prod(shape)).reshape(shape)


class _Lowering:
    def __init__(self, body: list[Node]) -> None:
        self.terms: list[RowTerm] = []
        self.inputs: list[tuple[Value, bool]] = []
        self.constants: list[int] = []
        self._body = set(body)
        self._known: dict[tuple[Value, bool], int] = {}
        self._made: dict[RowTerm, int] = {}
        self._gathers = any(node.primitive is GATHER for node in body)
        # For each index, a node that uses it: one whose ids are checked, if there is one.
        self.indices: dict[tuple[Value, Any, bool], Node] = {}
        for primitives in ((SCATTER, EXTREMES), (GATHER,)):
            for node in (node for node in body if node.primitive in primitives):
                known = self.indices.setdefault(index_key(node), node)
                if (
                    node.operand(1).node.primitive
                    is CHECKED_IDS
                    is not known.operand(1).node.primitive
                ):
                    self.indices[index_key(node)] = node
        for node in body:
            if not reduces_rows(node):
                self._term(node.results[0])

    def sink(self, node: Node, stored: Collection[Value]) -> Sink:
        dtype = name_of(node.results[0].dtype)
        if not reduces_rows(node):
            return Sink("store", (self._term(node.results[0]),), dtype)
        if node.primitive is MATRIX_PRODUCT:
            return Sink("outer", tuple(map(self._term, node.inputs)), dtype)
        if node.primitive is TOTAL:
            return Sink("average" if node.params["mean"] else "total", (self._sum(node),), dtype)
        src, kind = node.operand(0), node.params["reducer"].reduce
        if kind in ("sum", "mean"):
            return Sink(kind, (self._unrounded(src),), dtype)
        wide = self._converted(self._term(src), name_of(at_least_float32(src.dtype)))
        return Sink(kind, (wide,), dtype, counts_ties=any(x in stored for x in node.results[1:]))

    def _add(self, term: RowTerm) -> int:
        """Terms that take an input or a constant are never the same."""
        if term.function in (LOAD, PRODUCT, CONSTANT) or term not in self._made:
            self._made[term] = len(self.terms)
            self.terms.append(term)
        return self._made[term]

    def _converted(self, number: int, dtype: str) -> int:
        term = self.terms[number]
        return (
            number
            if term.dtype == dtype
            else self._add(RowTerm(CONVERT, dtype, term.width, (number,)))
        )

    def _rearranged(self, operands: Sequence[int], places: Array) -> int:
        first, picks = self.terms[operands[0]], tuple(places.ravel().tolist())
        if len(operands) == 1 and picks == tuple(range(first.width)):
            return operands[0]
        return self._add(RowTerm(REARRANGE, first.dtype, len(picks), tuple(operands), picks=picks))

    def _unrounded(self, value: Value) -> int:
        """The terms of a sum need not be rounded to a half type first."""
        number = self._term(value)
        if value.function == NARROW and value.node in self._body:
            return self.terms[number].operands[0]
        return number

    def _term(self, value: Value, in_rows: bool = True) -> int:
        if (value, in_rows) not in self._known:
            self._known[value, in_rows] = self._new_term(value, in_rows)
        return self._known[value, in_rows]

    def _new_term(self, value: Value, in_rows: bool) -> int:
        node, shape, dtype = value.node, _features(value, in_rows), name_of(value.dtype)
        term = RowTerm(LOAD, dtype, math.prod(shape), source=OWN if in_rows else SHARED)
        inside = in_rows and node in self._body and not reduces_rows(node)
        if not (inside or (is_free_in_rows if in_rows else is_free)(value)):
            self.inputs.append((value, False))
            return self._add(term)
        if node.primitive is ELEMENTWISE:
            return self._elementwise(node, term, shape, in_rows)
        if node.primitive is GATHER:
            self.inputs.append((node.operand(0), False))
            return self._add(term._replace(source=list(self.indices).index(index_key(node))))
        if node.primitive is TOTAL:
            return self._converted(self._sum(node), dtype)
        operand = self._term(node.operand(0))
        if node.primitive is MATRIX_PRODUCT:
            self.inputs.append((node.operand(1), node.params["flip_b"]))
            return self._add(RowTerm(PRODUCT, dtype, term.width, (operand,)))
        if node.primitive is RESHAPE:
            return operand
        return self._rearranged([self._term(each) for each in node.inputs], _picks(node, shape))

    def _elementwise(self, node: Node, term: RowTerm, shape: Shape, in_rows: bool) -> int:
        function = node.params["function"]
        if function == POSITION:
            return self._add(term._replace(function=POSITION))
        if function == CONSTANT:
            return self._constant(node.params["word"], term.dtype)
        places, operands = (row_operands(node) or ()) if in_rows else (), []
        for place, operand in enumerate(node.inputs):
            own = _features(operand, place in places)
            # A shared operand may have an axis of size 1 in the place of the rows.
            stretched = np.broadcast_to(_places(own), (1, *shape))
            operands.append(self._rearranged([self._term(operand, place in places)], stretched))
        if function == "copy":
            return operands[0]
        function = CONVERT if function == NARROW else function
        return self._add(RowTerm(function, term.dtype, term.width, tuple(operands)))

    def _constant(self, word: int, dtype: str) -> int:
        self.constants.append(word)
        return self._add(RowTerm(CONSTANT, dtype, 1))

    def _sum(self, node: Node) -> int:
        """Over the features that a total sums. Only dot products on edges stay in float32."""
        x, axes = node.operand(0), [axis - 1 for axis in node.params["axes"] if axis]
        shape, number = _features(x), self._unrounded(x)
        length = math.prod(shape[axis] for axis in axes)
        if length == 1:
            return number
        is_dot = self._gathers and self.terms[number].function == "multiply"
        if reduces_rows(node) or not is_dot:
            number = self._converted(number, "float64")
        dtype, width = self.terms[number].dtype, math.prod(shape) // length
        places = np.moveaxis(_places(shape), axes, range(-len(axes), 0))
        total = self._add(
            RowTerm(SUM, dtype, width, (number,), picks=tuple(places.ravel().tolist()))
        )
        if not node.params["mean"]:
            return total
        count = self._rearranged(
            [self._constant(word_of(length, dtype), dtype)], np.zeros(width, int)
        )
        return self._add(RowTerm("divide", dtype, width, (total, count)))


def _picks(node: Node, shape: Shape) -> Array:
    """Where each element of a row comes from, for a node that only moves features."""
    own = _features(node.operand(0))
    if node.primitive is TRANSPOSE:
        return _places(own).transpose([axis - 1 for axis in node.params["order"][1:]])
    axis = node.params["axis"] - 1
    if node.primitive is CONCAT:
        shapes = [_features(each) for each in node.inputs]
        starts = np.cumsum([0, *map(math.prod, shapes)])
        return np.asarray(np.concatenate(list(map(_places, shapes, starts)), axis))
    count = (shape if node.primitive is SLICE else own)[axis]
    window = fixed(node.params["start"]) + node.params["step"] * np.arange(count)
    if node.primitive is SLICE:
        return np.asarray(_places(own).take(window, axis))
    picks = np.full(shape, ZERO)
    picks[(*[slice(None)] * axis, window)] = _places(own)
    return picks

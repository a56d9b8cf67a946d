"""Einstein summation of one or two tensors, as diagonals, sums and one matrix product."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.graph.core import Value
from app.graph.indexing import Along, gather
from app.graph.layout import moves_elements, transpose
from app.graph.products import product
from app.graph.sizes import Dim, count_of, is_open, stretches
from app.graph.totals import total
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Parameter
from app.tensors import INT64, NUMBERS, is_float

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    value: Value
    # A letter for each axis. Those under an ellipsis are numbered from its end, as "-1".
    labels: list[str]

    def arranged(self, labels: list[str]) -> Value:
        """With its axes in this order. A label that it lacks gives an axis of size 1."""
        places = {label: axis for axis, label in enumerate(self.labels)}
        shape = tuple(self.value.shape[places[each]] if each in places else 1 for each in labels)
        return transpose(self.value, [places[x] for x in labels if x in places]).reshape(shape)


def _fault(equation: str, fault: str) -> Problem:
    detail = f"equation is {excerpt(equation)}, but {fault}"
    return Problem(Code.INVALID_PARAMETER, detail, "equation")


def _parts(equation: str, term: str) -> tuple[str, ...]:
    if not (found := _TERM.fullmatch(term)):
        raise _fault(equation, f"{excerpt(term)} may hold only letters and one ...")
    return found.groups("")


def _parsed(equation: str, tensors: Mapping[str, Value]) -> tuple[list[_Operand], list[str]]:
    """The operands, and the labels of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(tensors):
        fault = f"it needs one term for each of the tensors given, {' and '.join(tensors)}"
        raise _fault(equation, fault)
    operands, most = [], 0
    for term, (name, value) in zip(terms, tensors.items(), strict=True):
        before, dots, after = _parts(equation, term)
        spare = value.rank - len(before + after)
        if spare < 0 or (spare and not dots):
            raise _fault(equation, f"{excerpt(term)} does not fit {name}, of shape {value.shape}")
        operands.append(_Operand(value, [*before, *map(str, range(-spare, 0)), *after]))
        most = max(most, spare)
    ellipsis = [*map(str, range(-most, 0))]
    if not arrow:
        return operands, ellipsis + sorted(x for x in left if x.isalpha() and left.count(x) == 1)
    before, dots, after = _parts(equation, right)
    if ellipsis and not dots:
        raise _fault(equation, "the result needs a ... too")
    for letter in before + after:
        if letter not in left or right.count(letter) > 1:
            fault = "more than once" if letter in left else "and no operand has"
            raise _fault(equation, f"the result has {letter} {fault}")
    return operands, [*before, *ellipsis, *after]


def _diagonals(name: str, operand: _Operand) -> _Operand:
    """With one axis for each label."""
    for label in dict.fromkeys(operand.labels):
        x, labels = operand
        axes = [axis for axis, each in enumerate(labels) if each == label]
        if len(axes) == 1:
            continue
        size, others = x.shape[axes[0]], [axis for axis in range(x.rank) if axis not in axes]
        if any(x.shape[axis] != size for axis in axes):
            raise wrong_shape(name, x.shape, f"its axes that are named {label} must be equal")
        shape = (*(x.shape[axis] for axis in others), count_of([size] * len(axes)))
        distance = sum(count_of([size] * power) for power in range(len(axes)))
        places = x.graph.positions((size,), INT64) * distance
        picked = gather(transpose(x, others + axes).reshape(shape), places, Along(len(others)))
        operand = _Operand(picked, [*(labels[axis] for axis in others), label])
    return operand


def _summed(operand: _Operand, kept: Collection[str]) -> _Operand:
    """Over all other labels."""
    x, labels = operand
    stay = [axis for axis, label in enumerate(labels) if label in kept]
    summed = total(x, [axis for axis in range(x.rank) if axis not in stay])
    return _Operand(summed.reshape(tuple(x.shape[n] for n in stay)), [labels[n] for n in stay])


def _sizes(operand: _Operand) -> dict[str, Dim]:
    return dict(zip(operand.labels, operand.value.shape, strict=True))


def _matrices(
    x: _Operand, batch: list[str], rows: list[str], columns: list[str]
) -> tuple[Value, bool]:
    """With whether they are flipped, which may spare a copy."""
    order = [x.labels.index(label) for label in batch + columns + rows]
    flipped, sizes = not moves_elements(x.value.shape, order), _sizes(x)
    parts = [*[batch] * bool(batch), *((columns, rows) if flipped else (rows, columns))]
    shape = tuple(count_of(sizes[label] for label in part) for part in parts)
    return x.arranged([label for part in parts for label in part]).reshape(shape), flipped


def _contracted(a: _Operand, b: _Operand, result: list[str]) -> _Operand:
    of_a, of_b = _sizes(a), _sizes(b)
    for label in a.labels:
        if label in of_b and of_b[label] != 1 and not stretches(of_a[label], of_b[label]):
            what = label if label.isalpha() else "an axis under ..."
            needed = f"a has {a.value.shape}, and {what} cannot be {of_a[label]} and {of_b[label]}"
            raise wrong_shape("b", b.value.shape, needed)
    # An axis of size 1 stretches, so its label is left to the other operand.
    for label in [each for each in a.labels if each in of_b]:
        if of_a[label] == 1 and not is_open(of_b[label]):
            a = _summed(a, set(a.labels) - {label})
        elif of_b[label] == 1:
            b = _summed(b, set(b.labels) - {label})
    a, b = _summed(a, {*b.labels, *result}), _summed(b, {*a.labels, *result})
    batch = [label for label in result if label in a.labels and label in b.labels]
    inner = [label for label in a.labels if label not in result]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if not (inner and is_float(a.value.dtype)) or (batch and not (rows and columns)):
        # In the order of the operand with more axes, which is likely the larger.
        first, second = (a, b) if a.value.rank >= b.value.rank else (b, a)
        labels = [*dict.fromkeys(first.labels + second.labels)] if inner else result
        return _Operand(a.arranged(labels) * b.arranged(labels), labels)
    (left, flip_a), (right, flip_b) = (
        _matrices(a, batch, rows, inner),
        _matrices(b, batch, inner, columns),
    )
    labels, sizes = batch + rows + columns, _sizes(a) | _sizes(b)
    out = product(left, right, flip_a, flip_b)
    return _Operand(out.reshape(tuple(sizes[label] for label in labels)), labels)


def _einsum(equation: str, **tensors: Value) -> Value:
    operands, result = _parsed(equation, {name: x.widened() for name, x in tensors.items()})
    a, *others = map(_diagonals, tensors, operands)
    out = _summed(_contracted(a, others[0], result) if others else a, result).arranged(result)
    # Beside a half type, a single number has come as float32.
    return out.narrowed(min((x.dtype for x in tensors.values()), key=lambda each: each.itemsize))


OPS = (
    Op(
        "einsum",
        "Products and sums over axes that an equation names, as `numpy.einsum`.",
        inputs=(
            Input("a", "The first operand.", NUMBERS),
            Input("b", "The second operand, if the equation has one.", NUMBERS, required=False),
        ),
        parameters=(Parameter("equation", "For example `bij,bjk->bik`.", "text", required=True),),
        define=_einsum,
        example=Example(
            {"equation": "ij,ij->i"},
            {"a": [[1, 2], [3, 4]], "b": [[1, 0], [1, 1]]},
            {"out": [1, 7]},
        ),
    ),
)

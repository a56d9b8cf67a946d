"""Sizes as symbols, which behave as integers do.

A size has the value that it had in the call being planned. Each comparison of sizes uses that
value and is recorded as a guard. A plan serves every later call for which its guards hold.

Before a call runs, a size that the data decides has no value. Every comparison with it is then
false, so a check must ask whether sizes are known to `differ`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

# The value of each expression of a `Sizes`, for one call.
Values = list[int | None]

_Operator = Callable[[int, int], Any]
_CONSTANT, _GIVEN, _MEASURED = "constant", "given", "measured"


class Sizes:
    """The size expressions and guards of one graph."""

    def __init__(self) -> None:
        self._slots: dict[tuple[_Operator | str, int, int], Size] = {}
        self._guards: dict[tuple[_Operator, int, int], bool] = {}

    def given(self, number: int, value: int) -> Size:
        """A size that the call's tensors or parameters have."""
        return self._intern((_GIVEN, number, 0), value)

    def measured(self, number: int, value: int | None) -> Size:
        """A size that the data decides."""
        return self._intern((_MEASURED, number, 0), value)

    def of(self, size: Dim) -> Size:
        return (
            size if isinstance(size, Size) else self._intern((_CONSTANT, int(size), 0), int(size))
        )

    def _intern(self, expression: tuple[_Operator | str, int, int], value: int | None) -> Size:
        if (size := self._slots.get(expression)) is None:
            size = self._slots[expression] = Size(self, len(self._slots), value)
        return size

    def combine(self, function: _Operator, first: Dim, second: Dim) -> Size:
        a, b = self.of(first), self.of(second)
        return self._intern((function, a.slot, b.slot), _applied(function, a.value, b.value))

    def decide(self, relation: _Operator, first: Dim, second: Dim) -> bool:
        a, b = self.of(first), self.of(second)
        if a is b:
            return bool(relation(0, 0))
        if a.value is None or b.value is None:
            return False
        outcome = self._guards[relation, a.slot, b.slot] = relation(a.value, b.value)
        return bool(outcome)

    def evaluate(self, given: Sequence[int], measured: Sequence[int] = ()) -> Values | None:
        """None if a guard fails. What hangs on a size that is not measured yet is None."""
        values: Values = []
        for function, a, b in self._slots:
            if not isinstance(function, str):
                values.append(_applied(function, values[a], values[b]))
            elif function == _MEASURED:
                values.append(measured[a] if a < len(measured) else None)
            else:
                values.append(a if function == _CONSTANT else given[a])
        for (relation, a, b), outcome in self._guards.items():
            if _applied(relation, values[a], values[b]) not in (None, outcome):
                return None
        return values


def _applied(function: _Operator, a: int | None, b: int | None) -> Any:
    # A division by 0 is on a path that some guard rules out.
    if a is None or b is None or (b == 0 and function in (operator.floordiv, operator.mod)):
        return None
    return function(a, b)


def _arithmetic(function: _Operator, neutral: int | None, commutes: bool = False) -> Any:
    def forward(self: Size, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        plain = isinstance(other, int) and other == neutral
        return self if plain else self.table.combine(function, self, other)

    def reflected(self: Size, other: int) -> Dim:
        return forward(self, other) if commutes else self.table.combine(function, other, self)

    return forward, reflected


def _relation(function: _Operator) -> Any:
    def decide(self: Size, other: object) -> bool:
        if not isinstance(other, int | Size):
            return NotImplemented  # type: ignore[no-any-return]
        return self.table.decide(function, self, other)

    return decide


class Size:
    __slots__ = ("slot", "table", "value")

    def __init__(self, table: Sizes, slot: int, value: int | None) -> None:
        self.table, self.slot, self.value = table, slot, value

    __add__, __radd__ = _arithmetic(operator.add, 0, commutes=True)
    __mul__, __rmul__ = _arithmetic(operator.mul, 1, commutes=True)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic(operator.mod, None)
    __eq__ = _relation(operator.eq)
    __ne__ = _relation(operator.ne)
    __lt__ = _relation(operator.lt)
    __le__ = _relation(operator.le)
    __gt__ = _relation(operator.gt)
    __ge__ = _relation(operator.ge)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return self.value is None or self != 0

    def __repr__(self) -> str:
        return "any" if self.value is None else str(self.value)


Dim = int | Size
Dims = tuple[Dim, ...]


def is_open(size: Dim) -> bool:
    """Whether the data decides it, and has not yet."""
    return isinstance(size, Size) and size.value is None


def is_long(size: Dim) -> bool:
    """Whether it may be other than 1."""
    return is_open(size) or size != 1


def fixed(size: Dim) -> int:
    """Its value, for which alone the plan is then good."""
    if isinstance(size, int):
        return size
    assert size.value is not None
    size.table.decide(operator.eq, size, size.value)
    return size.value


def least(a: Dim, b: Dim) -> Dim:
    """Unlike `min`, this needs no guard."""
    return _either(min, a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    return _either(max, a, b)


def _either(choose: _Operator, a: Dim, b: Dim) -> Dim:
    if isinstance(a, Size):
        return a.table.combine(choose, a, b)
    return b.table.combine(choose, a, b) if isinstance(b, Size) else int(choose(a, b))


def count_of(shape: Iterable[Dim]) -> Dim:
    count: Dim = 1
    for size in shape:
        count = count * size
    return count


def differ(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether two shapes are known not to be the same."""
    return len(a) != len(b) or any(map(operator.ne, a, b))


def stretches(size: Dim, to: Dim) -> bool:
    """Whether it may be 1 or `to`."""
    return not (size != 1 and size != to)


def broadcast_shapes(a: Dims, b: Dims) -> Dims:
    """Of shapes that are known to broadcast."""
    if len(a) < len(b):
        a, b = b, a
    if a is b or not b:
        return a
    lead = len(a) - len(b)
    pairs = zip(a[lead:], b, strict=True)
    return a[:lead] + tuple(m if n == 1 or (is_open(n) and m != 1) else n for n, m in pairs)


def evaluated(thing: Any, values: Values) -> Any:
    """With each size in it, or in its tuples, as a number."""
    if isinstance(thing, Size):
        return values[thing.slot]
    return tuple([evaluated(each, values) for each in thing]) if type(thing) is tuple else thing

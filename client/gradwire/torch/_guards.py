"""What an export took for granted about the sizes of its arguments."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from gradwire._errors import TraceError
from gradwire.torch._elementwise import python_operator
from gradwire.torch._rows import Builder, Value, shape_of
from gradwire.torch._steps import Step

# By the name of SymPy's class, or of PyTorch's own.
_OPS = {
    "Add": "add", "Mul": "multiply", "Pow": "pow", "FloorDiv": "floor_divide", "Mod": "remainder",
    "PythonMod": "remainder", "Max": "maximum", "Min": "minimum", "IntTrueDiv": "divide",
    "Equality": "equal", "Unequality": "not_equal", "StrictLessThan": "less",
    "LessThan": "less_equal", "StrictGreaterThan": "greater", "GreaterThan": "greater_equal",
    "And": "logical_and", "Or": "logical_or", "Not": "logical_not",
}  # fmt: skip
# Export treats sizes of 0 and 1 apart, as they change what broadcasts.
_LEAST_OPEN_SIZE = 2


class Guards:
    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        """`examples` are the arguments as export saw them, with symbols for sizes."""
        self._sizes = [size for example in examples for size in shape_of(example)]
        # Each symbol, with the first place where it is a size by itself.
        self._places: dict[Any, int] = {}
        for place, size in enumerate(self._sizes):
            if isinstance(size, sympy.Symbol):
                self._places.setdefault(size, place)
        self._conditions: list[Any] = []
        if self._places:
            known = examples[0].fake_mode.shape_env
            conditions = [known.replace(guard.expr) for guard in known.guards]
            for symbol in self._places:
                bounds = known.var_to_range[symbol]
                conditions += [symbol >= bounds.lower] * bool(bounds.lower > _LEAST_OPEN_SIZE)
                conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
            self._conditions = [each for each in dict.fromkeys(conditions) if each.free_symbols]

    def hold_for(self, leaves: Sequence[torch.Tensor]) -> bool:
        sizes = [size for leaf in leaves for size in leaf.shape]
        values = {symbol: sizes[place] for symbol, place in self._places.items()}
        if min(values.values(), default=_LEAST_OPEN_SIZE) < _LEAST_OPEN_SIZE:
            return False
        for expected, size in zip(self._sizes, sizes, strict=True):
            if not isinstance(expected, int):
                expected = values[expected] if expected in values else _at(expected, values)
            if expected != size:
                return False
        return all(_at(condition, values) is sympy.true for condition in self._conditions)

    def as_steps(self, b: Builder, arguments: Sequence[Value]) -> list[Step]:
        """For a program that is called without us. As in PyTorch's, an open size may be 0 or 1."""
        sizes = [b.unary("size", x, axis=axis) for x in arguments for axis in range(x.rank)]

        def step(expression: Any) -> Any:
            if isinstance(expression, int) or expression.is_number:
                return int(expression) if expression % 1 == 0 else float(expression)
            if expression in self._places:
                return sizes[self._places[expression]]
            if (op := _OPS.get(type(expression).__name__)) is None:
                raise TraceError(f"the model's sizes must meet {expression}, which has no step")
            first, *others = map(step, expression.args)
            if not others:
                return b.unary(op, first)
            return reduce(lambda x, y: python_operator(op, b, x, y), others, first)

        pairs = zip(sizes, map(step, self._sizes), strict=True)
        equal = [b.binary("equal", size, due) for size, due in pairs if size is not due]
        return equal + [step(each) for each in self._conditions if not _only_rules_out_1(each)]


def _at(expression: Any, values: Mapping[Any, int]) -> Any:
    return expression.xreplace({symbol: sympy.Integer(size) for symbol, size in values.items()})


def _only_rules_out_1(condition: Any) -> bool:
    return isinstance(condition, sympy.Ne) and condition.rhs in (0, 1)

"""The operators `& | ^ ~`: logic on bool, and on each bit of an integer."""

import numpy as np

from app.graph.core import Value
from app.ops.record import Example, Input, Op
from app.tensors import BOOL, BOOLEAN, INTEGERS


def _of_bits(name: str, sign: str, *out: bool) -> Op:
    return Op(
        name,
        f"`a {sign} b`, with broadcasting.",
        inputs=(
            Input("a", "The first operand.", (BOOL, *INTEGERS)),
            Input("b", "The second operand.", (BOOL, *INTEGERS)),
        ),
        parameters=(),
        define=lambda a, b: a.apply(name, b),
        example=Example({}, {"a": [False, True, True], "b": [False, False, True]}, {"out": [*out]}),
        differentiable=False,
        elementwise=True,
    )


def _invert(x: Value) -> Value:
    return ~x if x.dtype == BOOLEAN else x.apply("bitwise_xor", int(~np.zeros((), x.dtype)))


OPS = (
    _of_bits("bitwise_and", "&", False, False, True),
    _of_bits("bitwise_or", "|", False, True, True),
    _of_bits("bitwise_xor", "^", False, True, False),
    Op(
        "bitwise_invert",
        "`~x`.",
        inputs=(Input("x", "The values.", (BOOL, *INTEGERS)),),
        parameters=(),
        define=_invert,
        example=Example({}, {"x": [False, True]}, {"out": [True, False]}),
        differentiable=False,
        elementwise=True,
    ),
)

"""The step that takes a gradient. It needs the steps before it, so it is no op to call alone."""

from typing import NoReturn

from app.ops.record import GRAD_OUT, Example, Input, Op, Role
from app.tensors import BOOL, FLOATS, NUMBERS


def _by_the_engine(**_: object) -> NoReturn:
    raise AssertionError("the engine expands grad steps itself, so that they can share a pass")


GRAD = Op(
    "grad",
    "The gradient of a step with respect to an input or an earlier step.",
    inputs=(
        Input("of", "What is differentiated.", FLOATS, Role.COTANGENT),
        Input("wrt", "Any floating input or step.", FLOATS, Role.COTANGENT),
        Input(
            GRAD_OUT,
            "It has the shape of `of`, or is one number. The default, 1, differentiates the sum.",
            (*NUMBERS, BOOL),
            Role.COTANGENT,
            required=False,
        ),
    ),
    parameters=(),
    define=_by_the_engine,
    example=Example({}, {}, {}),
    differentiable=False,
)

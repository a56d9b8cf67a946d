"""Ops that a translated model needs beside arithmetic: checks, saved values and random numbers."""

import ml_dtypes

from app.errors import Code, Problem
from app.graph.core import Graph, Kind, Primitive, Value, with_gradient
from app.graph.sizes import Dims, differ
from app.kernels.functions import DRAW_BITS
from app.kernels.interface import Backend
from app.ops.activations import random_draws
from app.ops.checks import wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, Role, Setting, with_rows
from app.tensors import BOOL, FLOAT64, FLOATS, NUMBERS, Array, dtype_named


def _require(backend: Backend, condition: Array) -> Array:
    if not backend.fetch(condition).all():
        detail = "condition is false: the inputs are not as the program requires"
        raise Problem(Code.INVALID_VALUE, detail, "condition")
    return condition


_REQUIRE = Primitive("require", _require, kind=Kind.RETURNS)


def _check(x: Value, condition: Value) -> Results:
    x.graph.effects.append(x.graph.add(_REQUIRE, (condition,), condition.dtype, condition.shape))
    return with_rows(x, "x")


def _saved(x: Value, value: Value) -> Results:
    if differ(x.shape, value.shape):
        raise wrong_shape("value", value.shape, f"it must have the shape of x, {x.shape}")
    return with_rows(with_gradient(value.astype(x.dtype), x, _unchanged), "x", "value")


def _unchanged(gradient: Value, out: Value) -> Value:
    return gradient


def _uniform(graph: Graph, shape: Dims, seed: Setting, dtype: str) -> Value:
    # With no more bits than the dtype has, or a draw could be rounded up to 1.
    bits = ml_dtypes.finfo(dtype_named(dtype)).nmant + 1  # type: ignore[no-untyped-call]
    draws = random_draws(graph, shape, seed).astype(FLOAT64) * 2.0 ** (bits - DRAW_BITS)
    return (draws.apply("floor") * 2.0**-bits).astype(dtype_named(dtype))


OPS = (
    Op(
        "check",
        "The same values, in a call that fails unless all of `condition` is true.",
        inputs=(
            Input("x", "The tensor.", (*NUMBERS, BOOL), leads=True),
            Input("condition", "Of any shape.", (BOOL,), Role.INDEX),
        ),
        parameters=(),
        define=_check,
        example=Example({}, {"x": [1, 2], "condition": True}, {"out": [1, 2]}),
    ),
    Op(
        "saved",
        "`value`, with the gradient going to `x`, which need then not be computed again.",
        inputs=(
            Input("x", "What gets the gradient.", FLOATS, leads=True),
            Input(
                "value", "The result, such as the value that `x` had in an earlier call.", FLOATS
            ),
        ),
        parameters=(),
        define=_saved,
        example=Example(
            {},
            {"x": [1, 2], "value": [3, 4], "grad_out": 1},
            {"out": [3, 4], "grad_x": [1, 1], "grad_value": [0, 0]},
        ),
    ),
    Op(
        "uniform",
        "Random numbers from 0 to below 1.",
        inputs=(),
        parameters=(
            Parameter("shape", "Its shape.", "list", minimum=0, required=True, is_size=True),
            Parameter(
                "seed", "With the step's name, it fixes the numbers.", "integer", 0, at_runtime=True
            ),
            Parameter("dtype", "The result's type.", "choice", "float64", choices=FLOATS),
        ),
        define=_uniform,
        example=Example(
            {"shape": "2", "seed": 1}, {}, {"out": [0.9085351346864105, 0.17911664350786283]}
        ),
        differentiable=False,
    ),
)

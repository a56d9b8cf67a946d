"""Element-wise ops of one tensor."""

import hashlib
import math
from collections.abc import Callable

from app.graph.core import Graph, Value
from app.graph.sizes import Dims
from app.kernels.functions import DRAW_BITS
from app.ops.record import Example, Input, Op, Parameter, Setting
from app.tensors import FLOAT64, FLOATS, NUMBERS, UINT64

_GATE_REACH = 800


def unary(
    name: str, summary: str, example: Example, define: Callable[..., Value] | None = None,
    parameters: tuple[Parameter, ...] = (), dtypes: tuple[str, ...] = FLOATS,
) -> Op:  # fmt: skip
    """With no `define`, it is the scalar function of its name."""
    return Op(
        name,
        summary,
        inputs=(Input("x", "The values.", dtypes),),
        parameters=parameters,
        define=define or (lambda x: x.apply(name)),
        example=example,
        elementwise=True,
    )


def _elu(x: Value) -> Value:
    # The exponential must stay finite where it is not used, or 0 times its slope would be NaN.
    return (x > 0).select(x, (x > 0).select(0, x).apply("expm1"))


def _gated(gate: Callable[[Value], Value], x: Value) -> Value:
    """`x * gate(x)`. Far out the gate is 0 or 1, and no infinity may meet it or its slopes."""
    high = x > _GATE_REACH
    inner = high.select(_GATE_REACH, (x < -_GATE_REACH).select(-_GATE_REACH, x))
    return high.select(x, inner * gate(inner))


def _tanh_gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), whose tail needs more digits of u than float32 has."""
    wide = x.astype(FLOAT64)
    doubled = wide * (wide * wide * 0.044715 + 1) * math.sqrt(8 / math.pi)
    return doubled.apply("sigmoid").astype(x.dtype)


def _gelu(x: Value, approximate: str) -> Value:
    return _gated(_tanh_gate if approximate == "tanh" else lambda x: x.apply("normal_cdf"), x)


def _dropout_key(seed: int, step: str) -> int:
    digest = hashlib.blake2b(f"{seed} {step}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_draws(graph: Graph, shape: Dims, seed: Setting) -> Value:
    """Integers of `DRAW_BITS` bits, which follow from the seed and the step's name."""
    key = seed.value(UINT64, _dropout_key, graph.origin.name)
    return key.apply("draw", graph.positions(shape, UINT64))


def _least_surviving_draw(p: float) -> int:
    return math.ceil(p * (1 << DRAW_BITS))


def _dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _dropout(x: Value, p: Setting, seed: Setting) -> Value:
    if p.known == 0:
        return x
    dropped = random_draws(x.graph, x.shape, seed) < p.value(UINT64, _least_surviving_draw)
    return dropped.select(0, x * p.value(x.dtype, _dropout_scale))


OPS = (
    unary(
        "relu",
        "`x` where it is above 0, and 0 elsewhere. NaN stays NaN.",
        Example({}, {"x": [-1, 0, 2], "grad_out": 1}, {"out": [0, 0, 2], "grad_x": [0, 0, 1]}),
        dtypes=NUMBERS,
    ),
    unary(
        "leaky_relu",
        "`x` where it is above 0, and `slope * x` elsewhere.",
        Example({"slope": 0.25}, {"x": [-2, 3]}, {"out": [-0.5, 3]}),
        lambda x, slope: x * (x > 0).select(1, slope.value(x.dtype)),
        parameters=(
            Parameter("slope", "The slope at and below 0.", "number", 0.01, at_runtime=True),
        ),
    ),
    unary(
        "elu",
        "`x` where it is above 0, and `exp(x) - 1` elsewhere.",
        Example({}, {"x": [-100, 0, 2]}, {"out": [-1, 0, 2]}),
        _elu,
    ),
    unary(
        "tanh", "The hyperbolic tangent.", Example({}, {"x": [-100, 0, 100]}, {"out": [-1, 0, 1]})
    ),
    unary(
        "sigmoid",
        "`1 / (1 + exp(-x))`.",
        Example({}, {"x": [0], "grad_out": 1}, {"out": [0.5], "grad_x": [0.25]}),
    ),
    unary(
        "gelu",
        "`x` times the standard normal distribution function at `x`.",
        Example({}, {"x": [0, 50], "grad_out": 1}, {"out": [0, 50], "grad_x": [0.5, 1]}),
        _gelu,
        parameters=(
            Parameter(
                "approximate",
                "`tanh` takes the usual approximation of that function.",
                "choice",
                "none",
                choices=("none", "tanh"),
            ),
        ),
    ),
    unary(
        "silu",
        "`x * sigmoid(x)`.",
        Example({}, {"x": [0, 50], "grad_out": 1}, {"out": [0, 50], "grad_x": [0.5, 1]}),
        lambda x: _gated(lambda x: x.apply("sigmoid"), x),
    ),
    unary(
        "softplus",
        "`log(1 + exp(x))`.",
        Example({}, {"x": [-1000, 0, 1000]}, {"out": [0, 0.6931471805599453, 1000]}),
    ),
    unary("erf", "The error function.", Example({}, {"x": [-100, 0, 100]}, {"out": [-1, 0, 1]})),
    unary(
        "sin",
        "The sine of an angle in radians.",
        Example({}, {"x": [0], "grad_out": 1}, {"out": [0], "grad_x": [1]}),
    ),
    unary("cos", "The cosine of an angle in radians.", Example({}, {"x": [0]}, {"out": [1]})),
    unary(
        "expm1",
        "`exp(x) - 1`, accurate near 0.",
        Example({}, {"x": [1e-20, -1000]}, {"out": [1e-20, -1]}),
    ),
    unary("log1p", "`log(1 + x)`, accurate near 0.", Example({}, {"x": [1e-20]}, {"out": [1e-20]})),
    unary("exp", "The exponential.", Example({}, {"x": [0, -1000]}, {"out": [1, 0]})),
    unary(
        "log",
        "The natural logarithm.",
        Example({}, {"x": [1], "grad_out": 3}, {"out": [0], "grad_x": [3]}),
    ),
    unary(
        "sqrt",
        "The square root.",
        Example({}, {"x": [4], "grad_out": 1}, {"out": [2], "grad_x": [0.25]}),
    ),
    unary(
        "dropout",
        "Set elements to 0 at random, and scale the others by `1 / (1 - p)`.",
        Example({"p": 0.5, "seed": 1}, {"x": [1, 2, 3, 4]}, {"out": [2, 0, 0, 0]}),
        _dropout,
        parameters=(
            Parameter(
                "p", "The probability of a 0.", "number", 0.5, bounds=(0, 1), at_runtime=True
            ),
            Parameter(
                "seed", "With the step's name, it fixes the mask.", "integer", 0, at_runtime=True
            ),
        ),
    ),
)

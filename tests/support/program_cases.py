"""Programs with known answers."""

from numpy import inf

from app.errors import Code
from tests.support.cases import bf16, call, f16, f32, f64
from tests.support.graphs import graph


def _program(inputs, **steps):
    return call(graph(inputs, list(steps)[-1], **steps))


def _uses(*factors):
    steps = {"s0": ("multiply", "x", factors[0])}
    for n, factor in enumerate(factors[1:], 1):
        steps |= {f"t{n}": ("multiply", "x", factor), f"s{n}": ("add", f"s{n - 1}", f"t{n}")}
    return steps


def _third(op, *rest, weights="w"):
    """The output is the second derivative in the direction `v`, so its gradient is the third."""
    return {
        "y": (op, "x", *rest),
        "first": ("grad", "y", "x", weights),
        "second": ("grad", "first", "x", "v"),
    }


_ONES = {"grad_out": 1, "tangent_x": 1}
_MASK = [False, False, True]

PROGRAM_CASES = {
    "a power is rounded once": _program("x", y=("pow", "x", 100))(x=bf16([1.046875]))(
        out=bf16([97.5])
    ),
    "a whole power is exact": _program("x", y=("pow", 2, "x"))(x=f16([3, 10, 15]))(
        out=f16([8, 1024, 32768])
    ),
    "a power's gradient does not overflow midway": _program("x", y=("pow", "x", -6))(
        x=f32([2**-11]), grad_out=1
    )(out=[2.0**66], grad_x=[-6 * 2.0**77]),
    "the branch not taken": _program("m x", r=("sqrt", "x"), y=("where", "m", "r", "x"))(
        m=_MASK, x=f32([-9, 0, 16]), **_ONES
    )(
        out=[-9, 0, 4],
        grad_x=[1, 1, 0.125],
        tangent_out=[1, 1, 0.125],
        tangent_grad_x=[0, 0, -(2**-8)],
    ),
    "the branch not taken, with a shared weight": _program(
        "m w x", log=("log", "x"), p=("multiply", "w", "log"), y=("where", "m", "p", 0.0)
    )(m=_MASK, w=f64([2]), x=f64([-1, 0, 4]), **_ONES)(
        grad_w=[1.3862943611198906], grad_x=[0, 0, 0.5], tangent_grad_w=[0.25]
    ),
    "a half gradient from many uses": _program("x", **_uses(256, *[1] * 41, 0, *[1] * 7))(
        x=bf16([1]), **_ONES
    )(grad_x=bf16([304]), tangent_out=bf16([304])),
    "a half gradient from many gathers": call(
        graph("x i", {"a": "a", "b": "b", "c": "c"}, a=("multiply", "x", 256),
              b=("gather", "x", "i"), c=("sum", "x"))
    )(x=bf16([1, 1]), i=[0], grad_a=1, grad_b=1, grad_c=1)(grad_x=bf16([258, 256])),
    "a cast rounds a chain of halves": _program(
        "x", more=("add", "x", 1), same=("cast", "more", {"dtype": "bfloat16"}),
        y=("add", "same", -256),
    )(x=bf16([256]))(out=bf16([0])),
    "a gradient penalty": _program(
        "x", squares=("multiply", "x", "x"), loss=("sum", "squares"), g=("grad", "loss", "x"),
        gg=("pow", "g", 2), penalty=("sum", "gg"), total=("add", "loss", "penalty"),
    )(x=f64([1, 2]), grad_out=1)(out=25, grad_x=[10, 20]),
    "a mask, three times": _program("x w v", **_third("softmax"))(
        x=f64([0, -inf, 0]), w=f64([1, inf, 0]), v=f64([1, inf, 0]), grad_out=[1, 7, 0]
    )(out=[0, 0, 0], grad_x=[-0.125, 0, 0.125], grad_w=[0, 0, 0], grad_v=[0, 0, 0]),
    "log-sum far apart, three times": _program("x w v", **_third("log_softmax"))(
        x=f64([-800, 1600, -inf]), w=f64([1, 0, 0]), v=f64([1, 2, 3]), grad_out=[1, 0, 4]
    )(out=[0, 0, 0], grad_x=[0, 0, 0]),
    "a row masked wholly, three times": _program(
        "x w v", **_third("log_softmax", {"masked": "zero"})
    )(x=f32([-inf, -inf]), w=f32([1, 2]), v=f32([1, 2]), grad_out=1)(
        out=[0, 0], grad_x=[0, 0], grad_w=[0, 0], grad_v=[0, 0]
    ),
    "three zero factors, three times": _program(
        "base i x v", y=("scatter", "base", "i", "x", {"reduce": "prod"}),
        first=("grad", "y", "x"), second=("grad", "first", "x", "v"),
    )(base=f64([2]), i=[0, 0, 0], x=f64([0, 0, 0]), v=f64([1, 0, 0]), grad_out=[0, 1, 0])(
        out=[0, 0, 0], grad_x=[0, 0, 2], grad_base=[0]
    ),
    "a gradient of a step that equals another": _program(
        "x", a=("exp", "x"), b=("exp", "x"), y=("multiply", "a", "b"), g=("grad", "y", "a")
    )(x=f64([0]), grad_out=1)(out=[1], grad_x=[1]),
    "a gradient of a step that is its input": _program(
        "x", same=("reshape", "x", {"shape": [1]}), y=("multiply", "same", "x"),
        g=("grad", "y", "same"),
    )(x=f64([3]))(out=[3]),
    "a gradient of what does not lead there": _program("x y", g=("grad", "x", "y"))(
        x=f32([1]), y=f16([1, 2])
    )(out=f16([0, 0])),
    "a gradient of integers": _program("x y", g=("grad", "x", "y"))(x=f32([1]), y=[1])(
        Code.INVALID_DTYPE
    ),
    "an input named like a tangent": _program("x tangent_x", y=("add", "x", "tangent_x"))(
        x=f32([1]), tangent_x=f32([2]), grad_out=1
    )(out=[3], grad_tangent_x=[1]),
    "an output named like a tangent": call(
        graph("x", {"y": "y", "tangent_y": "x"}, y=("multiply", "x", 3))
    )(x=f32([2]), tangent_x=1)(y=[6], tangent_y=[2], tangent_tangent_y=[1]),
}  # fmt: skip

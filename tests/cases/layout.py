"""Ops that move or convert values."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import bf16, call, f16, f32, f64, i64, u8, u64

CASES = {
    "a reshape to a number": call("reshape", shape=())(x=[[True]])(out=np.True_),
    "a shape that is not filled": call("reshape", shape=(2, -1))(x=f32([1, 2, 3]))(
        Code.INVALID_PARAMETER
    ),
    "two open sizes": call("reshape", shape=(-1, -1))(x=f32([1]))(Code.INVALID_PARAMETER),
    "an open size beside 0": call("reshape", shape=(0, -1))(x=f32([]))(Code.INVALID_PARAMETER),
    "an empty shape past any array": call("reshape", shape=(0, 2**62, 2**62))(x=f32([]))(
        Code.RESULT_TOO_LARGE
    ),
    "a transpose of a number": call("transpose")(x=f32(3), grad_out=2)(out=3, grad_x=2),
    "too few axes to transpose": call("transpose", axes=(0,))(x=f32([[1]]))(Code.INVALID_PARAMETER),
    "bools side by side": call("concat", axis=-1)(a=[[True], [False]], b=[[False], [True]])(
        out=np.eye(2, dtype=bool)
    ),
    "parts that do not fit": call("concat")(a=f32([[1]]), b=f32([[1, 2]]))(Code.INVALID_SHAPE),
    "a number cannot be joined": call("concat")(a=f32([1]), b=f32(2))(Code.INVALID_SHAPE),
    "a cast's gradient has the input's dtype": call("cast", dtype="float64")(
        x=f32([0.5]), grad_out=[3]
    )(out=f64([0.5]), grad_x=f32([3])),
    "a cast clamps": call("cast", dtype="int64")(
        x=f32([nan, -inf, 2.0**63, -2.7, 2.7]), grad_out=1
    )(out=i64([0, -(2**63), 2**63 - 1, -2, 2]), grad_x=f32([0] * 5)),
    "a cast of halves clamps": call("cast", dtype="uint8")(x=bf16([nan, -1, 300, 254]))(
        out=u8([0, 0, 255, 254])
    ),
    "a cast past the signed range": call("cast", dtype="uint64")(x=[2.0**63, 2.0**64, -0.5])(
        out=u64([2**63, 2**64 - 1, 0])
    ),
    "a cast to bool": call("cast", dtype="bool")(x=f32([nan, -0.0, 0.25]))(
        out=np.array([True, False, True])
    ),
    "a gap in the parts": call("stack")(**{"x.0": f32([1]), "x.2": f32([1])})(Code.MISSING_TENSOR),
    "both kinds of parts": call("concat")(a=f32([1]), **{"x.0": f32([1])})(Code.UNKNOWN_TENSOR),
    "one of two parts": call("concat")(a=f32([1]))(Code.MISSING_TENSOR),
    "unequal parts": call("stack")(**{"x.0": f32([1]), "x.1": f32([1, 2])})(Code.INVALID_SHAPE),
    "twelve parts in order": call("concat")(**{f"x.{n}": u8([n]) for n in range(12)})(
        out=np.arange(12, dtype=u8)
    ),
    "numbers beside a half": call("stack")(**{"x.0": f16(1), "x.1": 2.5})(out=f16([1, 2.5])),
    "backwards past both ends": call("slice", start=99, stop=-99, step=-2)(
        x=f32([1, 2, 3, 4]), grad_out=[1, 2]
    )(out=[4, 2], grad_x=[0, 2, 0, 1]),
    "a huge step": call("slice", step=2**63 - 1)(x=f32([1, 2]), grad_out=1)(out=[1], grad_x=[1, 0]),
    "a step of 0": call("slice", step=0)(x=f32([1]))(Code.INVALID_PARAMETER),
    "a shape that shrinks": call("broadcast_to", shape=(1,))(x=f32([1, 2]))(Code.INVALID_PARAMETER),
    "a range of one bound": call("arange", start=3, dtype="uint8")()(out=u8([0, 1, 2])),
    "a range of floats": call("arange", stop=3.0)()(out=f64([0, 1, 2])),
    "a range of huge integers": call("arange", start=2**63 - 2, stop=2**63)()(
        out=i64([2**63 - 2, 2**63 - 1])
    ),
    "a range past its dtype": call("arange", stop=257, dtype="uint8")()(Code.INVALID_PARAMETER),
    "a range that stands still": call("arange", stop=3, step=0)()(Code.INVALID_PARAMETER),
    "a range with no end": call("arange", stop=inf)()(Code.INVALID_PARAMETER),
    "a range too long to hold": call("arange", stop=1e300)()(Code.RESULT_TOO_LARGE),
    "full of masks": call("full", shape=(2,), value=-inf, dtype="float16")()(out=f16([-inf] * 2)),
    "full of an exact integer": call("full", shape=(), value=2**63 - 1)()(out=i64(2**63 - 1)),
    "full of what would wrap": call("full", shape=(1,), value=256, dtype="uint8")()(
        Code.INVALID_PARAMETER
    ),
    "NaN is not 0": call("nonzero")(x=f32([0, nan, -0.0, 2]))(out=i64([[1, 3]])),
    "no places": call("nonzero")(x=np.zeros((2, 3), bool))(out=np.zeros((2, 0), i64)),
}

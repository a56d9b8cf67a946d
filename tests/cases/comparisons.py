"""Element-wise ops that give bool."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, i64, u8, u64


def flags(*values):
    return np.array(values, bool)


CASES = {
    "integers against a fraction": call("greater")(a=i64([2, 3]), b=2.5)(out=flags(0, 1)),
    "a number that would wrap": call("equal")(a=u8([44, 255]), b=300)(out=flags(0, 0)),
    "a number below all": call("less")(a=-1, b=u64([0, 2**64 - 1]))(out=flags(1, 1)),
    "past the digits of a float": call("greater")(a=i64([2**53, 2**53 + 1]), b=2.0**53)(
        out=flags(0, 1)
    ),
    "a number is rounded as the floats were": call("equal")(a=f32([0.1, 0.2]), b=0.1)(
        out=flags(1, 0)
    ),
    "also for halves": call("less_equal")(a=f16([0.3, 0.4]), b=0.3)(out=flags(1, 0)),
    "NaN differs from all": call("not_equal")(a=f32([nan, 0]), b=f32([nan, -0.0]))(out=flags(1, 0)),
    "NaN has no order": call("greater_equal")(a=f32([nan, inf]), b=inf)(out=flags(0, 1)),
    "false is less than true": call("less")(a=flags(0, 1, 0), b=flags(1, 1, 0))(out=flags(1, 0, 0)),
    "bool against a number": call("greater")(a=flags(0, 1), b=0.5)(out=flags(0, 1)),
    "NaN is true": call("logical_and")(a=f32([nan, 0.5, -0.0]), b=256)(out=flags(1, 1, 0)),
    "integers are finite": call("isfinite")(x=u8([0, 255]))(out=flags(1, 1)),
    "bool is never NaN": call("isnan")(x=flags(0, 1))(out=flags(0, 0)),
    "sizes that do not fit": call("less")(a=f32([1, 2]), b=f32([1, 2, 3]))(Code.INVALID_SHAPE),
}

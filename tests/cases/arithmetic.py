"""Element-wise ops of two tensors."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, f64, i8, i64, u8

CASES = {
    "both terms stretch": call("add", alpha=-2)(a=f32([[1], [2]]), b=f32([1, 2, 3]), grad_out=1)(
        out=[[-1, -3, -5], [0, -2, -4]], grad_a=[[3], [3]], grad_b=[-4, -4, -4]
    ),
    "alpha is not rounded first": call("add", alpha=-0.1)(a=f32([0.1]), b=f32([1]))(
        out=[float(f32(0.1)) - 0.1]
    ),
    "integer terms wrap": call("add", alpha=-1)(a=u8([1, 200]), b=u8([2, 100]))(out=u8([255, 100])),
    "a fraction of integers": call("add", alpha=0.5)(a=[1], b=[1])(Code.INVALID_PARAMETER),
    "sizes that do not broadcast": call("add")(a=f32([1, 2]), b=f32([1, 2, 3]))(Code.INVALID_SHAPE),
    "stretched to nothing": call("multiply")(a=f32([2]), b=f32([]), grad_out=1)(
        out=f32([]), grad_a=f32([0]), grad_b=f32([])
    ),
    "a number's gradient passes the range of a half": call("multiply")(
        a=np.full(3000, f16(100)), b=f32(2), grad_out=1
    )(grad_b=f32(3e5)),
    "a number's gradient does not drift": call("add")(
        a=np.zeros(10**5, f32), b=f32([0]), grad_out=0.1
    )(grad_b=[1e4]),
    "a whole number over floats": call("divide")(a=1, b=f32([2, 0, -0.0]), grad_out=1)(
        out=f32([0.5, inf, -inf]), grad_b=[-0.25, -inf, -inf]
    ),
    "a quotient of integers": call("divide")(a=[1], b=[2])(Code.INVALID_DTYPE),
    "the branch not taken spoils nothing": call("where")(
        condition=[256, 0], a=f32([1, nan]), b=f32([inf, 2]), grad_out=[nan, inf]
    )(out=[1, 2], grad_a=[nan, 0], grad_b=[0, inf]),
    "NaN is the maximum": call("maximum")(a=f32([nan, 1, 2]), b=f32([1, nan, 2]), grad_out=1)(
        out=[nan, nan, 2], grad_a=[1, 1, 0.5], grad_b=[1, 1, 0.5]
    ),
    "at the bounds": call("clip", min=0, max=1)(x=f32([-inf, 0, 1, 2, nan]), grad_out=1)(
        out=[0, 0, 1, 1, nan], grad_x=[0, 1, 1, 0, 1]
    ),
    "bounds past the dtype": call("clip", min=-inf, max=300)(x=u8([0, 255]))(out=u8([0, 255])),
    "an exact bound": call("clip", max=2**62 + 1)(x=i64([2**63 - 1]))(out=i64([2**62 + 1])),
    "a fraction bounds integers": call("clip", min=0.5)(x=i64([0]))(Code.INVALID_PARAMETER),
    "a bound of NaN": call("clip", min=nan)(x=f32([0]))(Code.INVALID_PARAMETER),
    "a sign has no slope": call("sign")(x=f32([-inf, 0, nan]), grad_out=1)(
        out=[-1, 0, nan], grad_x=[0, 0, 0]
    ),
    "the least integer over -1": call("floor_divide")(a=i64([-(2**63), -7]), b=i64([-1, 2]))(
        out=i64([-(2**63), -4])
    ),
    "a quotient just below a whole": call("floor_divide")(a=f64([1, -1, 1]), b=f64([0.1, inf, 0]))(
        out=[9, -1, inf]
    ),
    "the sign of a remainder": call("remainder")(a=i8([7, -7, -128]), b=i8([-3, 3, -1]))(
        out=i8([-2, 2, 0])
    ),
    "integers over 0": call("remainder")(a=i8([7, 7]), b=i8([1, 0]))(Code.INVALID_VALUE),
}

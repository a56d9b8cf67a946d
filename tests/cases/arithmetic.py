"""Element-wise ops of two tensors."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, u8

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
}

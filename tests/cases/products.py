"""Matrix products."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32

CASES = {
    "a size-1 axis, backward": call("tensordot", axes=1)(
        a=f32([[1, 2, 3]]), b=f32([[1, 0], [0, 1], [2, 2]]), grad_out=[[1, 10]]
    )(out=[[7, 8]], grad_a=[[1, 10, 22]], grad_b=[[1, 10], [2, 20], [3, 30]]),
    "crossed axes": call("tensordot", axes_a=(1, 0), axes_b=(0, -1))(
        a=f32([[1, 2], [3, 4]]), b=f32([[5, 6], [7, 8]]), grad_out=1
    )(out=69, grad_a=[[5, 7], [6, 8]], grad_b=[[1, 3], [2, 4]]),
    "the outer product": call("tensormmul", axes_a=(), axes_b=())(a=f32([1, 2]), b=f32([3]))(
        out=[[3], [6]]
    ),
    "an empty contraction": call("tensordot", axes=1)(
        a=np.zeros((2, 0), f32), b=np.zeros((0, 1), f32)
    )(out=[[0], [0]]),
    "a long half contraction": call("tensordot", axes=1)(
        a=np.ones(6000, f16), b=np.ones(6000, f16)
    )(out=f16(6000)),
    "1 against n": call("tensordot", axes=1)(a=f32([[1]]), b=f32([[1], [2]]))(Code.INVALID_SHAPE),
    "a repeated axis": call("tensordot", axes_a=(0, -2), axes_b=(0, 1))(a=f32([[1]]), b=f32([[1]]))(
        Code.INVALID_PARAMETER
    ),
    "lists of unequal length": call("tensordot", axes_a=(0,), axes_b=())(a=f32([1]), b=f32([1]))(
        Code.INVALID_PARAMETER
    ),
    **{
        f"the equation {equation}": call("einsum", equation=equation)(a=f32([[1, 2]]))(code)
        for equation, code in {
            "i": Code.INVALID_PARAMETER,
            "ij,jk": Code.INVALID_PARAMETER,
            "ij->k": Code.INVALID_PARAMETER,
            "ij->ii": Code.INVALID_PARAMETER,
            "i1": Code.INVALID_PARAMETER,
            "ij->->": Code.INVALID_PARAMETER,
            "...j->j": Code.INVALID_PARAMETER,
            "ii": Code.INVALID_SHAPE,
        }.items()
    },
    "a letter of two sizes": call("einsum", equation="i,i")(a=f32([1, 2]), b=f32([1, 2, 3]))(
        Code.INVALID_SHAPE
    ),
    "a diagonal sees nothing else": call("einsum", equation="ii")(
        a=f32([[1, nan], [inf, 2]]), grad_out=1
    )(out=3, grad_a=[[1, 0], [0, 1]]),
}

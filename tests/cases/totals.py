"""Reductions along axes."""

import numpy as np
from numpy import nan

from app.errors import Code
from tests.support.cases import call, f16, f32, i8, i64

CASES = {
    "a sum over all does not drift": call("sum")(x=np.full(10**6, f32(0.1)))(out=f32(1e5)),
    "a sum of columns does not drift": call("sum", axes=(0,))(x=np.full((10**5, 2), f32(0.1)))(
        out=[1e4, 1e4]
    ),
    "a mean whose sum no half holds": call("mean")(x=np.full(5000, f16(60000)))(out=f16(60000)),
    "axes that are not neighbours": call("mean", axes=(-1, 0), keepdims=True)(
        x=np.arange(8, dtype=f32).reshape(2, 2, 2), grad_out=[[[4], [8]]]
    )(out=[[[2.5], [4.5]]], grad_x=[[[1, 1], [2, 2]]] * 2),
    "a sum of int8 wraps": call("sum")(x=i8([100, 100]))(out=i8(-56)),
    "a mean of int8 rounds down": call("mean", axes=(1,))(x=i8([[100, 101], [-1, -2]]))(
        out=i8([100, -2])
    ),
    "the mean of no floats": call("mean", axes=(0,))(x=np.zeros((0, 2), f32))(out=[nan, nan]),
    "the mean of no integers": call("mean")(x=i64([]))(out=i64(0)),
    "the axis of a number": call("sum", axes=(-1,))(x=f32(3), grad_out=2)(out=3, grad_x=2),
    "an axis summed twice": call("sum", axes=(0, -1))(x=f32([1]))(Code.INVALID_PARAMETER),
}

"""Scatters."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, f64, i32, i64, u8

CASES = {
    "a half number with many tiny gradients": call("scatter", reduce="mean", include_self=False)(
        x=f16([0]), index=np.zeros(50000, i64), src=f16(1), grad_out=0.001
    )(grad_src=f16(0.001)),
    "a zero factor": call("scatter", reduce="prod")(
        x=f32([2]), index=[0, 0], src=f32([0, 3]), grad_out=1
    )(out=[0], grad_x=[0], grad_src=[6, 0]),
    "a product that underflows": call("scatter", reduce="prod")(
        x=f32([1e-30]), index=[0], src=f32([1e-30]), grad_out=1
    )(out=[0], grad_x=[1e-30], grad_src=[1e-30]),
    "a product that leaves float64 and returns": call("scatter", reduce="prod")(
        x=f64([1e-200]), index=[0, 0, 0], src=f64([1e-200, 1e200, 1e200]), grad_out=1
    )(out=[1], grad_x=[1e200], grad_src=[1e200, 1e-200, 1e-200]),
    "an overwritten value has no gradient": call("scatter")(
        x=f32([1, 2]), index=[0, 0, 0], src=f32([7, 8, 9]), grad_out=[1, 10]
    )(out=[9, 2], grad_x=[0, 10], grad_src=[0, 0, 1]),
    "src larger than index": call("scatter", reduce="sum")(
        x=f32([0, 0]), index=[1], src=f32([4, 5, 6]), grad_out=[2, 3]
    )(out=[0, 4], grad_x=[2, 3], grad_src=[3, 0, 0]),
    "src is one number": call("scatter", reduce="sum")(
        x=f32([0, 0]), index=[1, 1, 0], src=2.5, grad_out=[1, 10]
    )(out=f32([2.5, 5]), grad_src=21),
    "a number that the dtype cannot hold": call("scatter")(x=u8([0]), index=[0], src=300)(
        Code.INVALID_VALUE
    ),
    "two dtypes": call("scatter")(x=f32([0]), index=[0], src=f64([1]))(Code.INVALID_DTYPE),
    "x left out, many writers": call("scatter", reduce="sum", include_self=False)(
        x=f32([100, 200]), index=np.zeros(4096, i64), src=np.ones(4096, f32), grad_out=1
    )(out=[4096, 200], grad_x=[0, 1]),
    "x left out of a tie": call("scatter", reduce="max", include_self=False)(
        x=f32([3]), index=[0, 0], src=f32([3, 1]), grad_out=1
    )(out=[3], grad_x=[0], grad_src=[1, 0]),
    "a NaN in x that is left out": call("scatter", reduce="mean", include_self=False)(
        x=f32([[nan, inf]]), index=[0], src=f32([[1, 2]])
    )(out=[[1, 2]]),
    "an integer mean": call("scatter", reduce="mean")(x=i32([-3]), index=[0], src=i32([-4]))(
        out=i32([-4])
    ),
    "an integer sum wraps": call("scatter", reduce="sum")(x=u8([200]), index=[0], src=u8([100]))(
        out=u8([44])
    ),
    "out of range, writing": call("scatter")(x=f32([1]), index=[-2], src=0)(
        Code.INDEX_OUT_OF_RANGE
    ),
}

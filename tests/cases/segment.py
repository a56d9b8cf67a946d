"""Segments."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, i32, i64, u64

CASES = {
    "a half mean": call("segment_reduce", reduce="mean")(
        x=f16(np.repeat([1, 3], 3000)), segment_ids=np.zeros(6000, i64)
    )(out=f16([2])),
    "an integer mean that would overflow": call("segment_reduce", reduce="mean")(
        x=np.full(4, 2**30, i32), segment_ids=[0, 0, 0, 0]
    )(out=i32([2**30])),
    "a mean past 64 bits": call("segment_reduce", reduce="mean")(
        x=u64([2**64 - 1, 2**64 - 3]), segment_ids=[1, 1]
    )(out=u64([0, 2**64 - 2])),
    "a long sum": call("segment_reduce")(
        x=np.full(10**6, 0.1, f32), segment_ids=np.zeros(10**6, i64)
    )(out=[100000]),
    "a long sum in float64": call("segment_reduce")(
        x=np.full(10**6, 0.1), segment_ids=np.zeros(10**6, i64)
    )(out=[100000]),
    "a long sum of rows": call("segment_reduce")(
        x=np.full((10**6, 2), 0.1, f32), segment_ids=np.zeros(10**6, i64)
    )(out=[[100000, 100000]]),
    "ties, with a negative gradient": call("segment_reduce", reduce="max")(
        x=f32([3, 3, 1]), segment_ids=[0, 0, 0], grad_out=[-1]
    )(out=[3], grad_x=[-0.5, -0.5, 0]),
    "ties as in Paddle": call("segment_reduce", reduce="max", ties="all")(
        x=f32([3, 3, 1]), segment_ids=[0, 0, 0], grad_out=[2]
    )(grad_x=[2, 2, 0]),
    "-inf is not empty": call("segment_reduce", reduce="max", num_segments=3)(
        x=f32([-4, -inf]), segment_ids=[0, 2], grad_out=1
    )(out=[-4, 0, -inf], grad_x=[1, 1]),
    "NaN wins": call("segment_reduce", reduce="min")(
        x=f32([1, nan, 0, 2]), segment_ids=[0, 0, 0, 1], grad_out=1
    )(out=[nan, 2], grad_x=[0, 1, 0, 1]),
    "no rows": call("segment_reduce", reduce="max", num_segments=3)(
        x=np.zeros((0, 2), f32), segment_ids=i64([])
    )(out=np.zeros((3, 2), f32)),
    "a negative id": call("segment_reduce")(x=f32([1, 2]), segment_ids=[-1, 0])(
        Code.INDEX_OUT_OF_RANGE
    ),
    "an id past num_segments": call("segment_reduce", num_segments=1)(x=f32([1]), segment_ids=[1])(
        Code.INDEX_OUT_OF_RANGE
    ),
    "a tiny request for a huge result": call("segment_reduce")(x=f32([1]), segment_ids=[10**15])(
        Code.RESULT_TOO_LARGE
    ),
    "an empty result of an impossible shape": call("segment_reduce")(
        x=np.zeros((1, 0), f32), segment_ids=u64([2**64 - 1])
    )(Code.RESULT_TOO_LARGE),
    "a group-by of integers": call("segment_reduce", compact=True)(
        x=f32([1, 2, 4]), segment_ids=[10**15, -7, 10**15], grad_out=[1, 2]
    )(out=[2, 5], out_ids=[-7, 10**15], out_counts=[1, 2], grad_x=[2, 1, 2]),
    "a group-by of strings": call("segment_reduce", compact=True)(
        x=f32([1, 2, 4]), segment_ids=["zoë", "al", "zoë"]
    )(out=[2, 5], out_ids=["al", "zoë"], out_counts=[1, 2]),
}

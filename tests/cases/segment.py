"""Segments."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, f64, i32, i64, u8, u64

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
    "logsumexp of masks and of nothing": call("segment_reduce", reduce="logsumexp", num_segments=3)(
        x=f32([-inf, -inf, 1000, 1000]),
        segment_ids=[0, 0, 2, 2],
        grad_out=1,
        tangent_x=[1, 2, 1, 0],
    )(
        out=[-inf, -inf, 1000.6931472],
        grad_x=[0, 0, 0.5, 0.5],
        tangent_out=[0, 0, 0.5],
        tangent_grad_x=[0, 0, 0.25, -0.25],
    ),
    "logsumexp near 0": call("segment_reduce", reduce="logsumexp")(
        x=f32([0, -25, -inf]), offsets=[0, 3], grad_out=1
    )(out=[1.3887944e-11], grad_x=[1, 1.3887944e-11, 0]),
    "logsumexp of a difference that rounds": call("segment_reduce", reduce="logsumexp")(
        x=f32([3 * 2.0**-20, -64]), offsets=[0, 2], grad_out=1
    )(grad_x=[1, np.exp(-64 - 3 * 2.0**-20)]),
    "logsumexp at the ends of the range": call("segment_reduce", reduce="logsumexp")(
        x=f32([inf, 1, nan, inf, 3e38, -3e38]), offsets=[0, 2, 4, 6]
    )(out=[inf, nan, 3e38]),
    "std of equal values": call("segment_reduce", reduce="std")(
        x=f32([3, 3, 1, 5]), segment_ids=[0, 0, 1, 1], grad_out=1
    )(out=[0, 2], grad_x=[0, 0, -0.5, 0.5]),
    "std of equal values whose mean rounds": call("segment_reduce", reduce="std")(
        x=f64([0.1, 0.1, 0.1]), offsets=[0, 3], grad_out=1, tangent_x=[1, 2, 4]
    )(out=[0], grad_x=[0, 0, 0], tangent_out=[0], tangent_grad_x=[0, 0, 0]),
    "std whose squares leave the range": call("segment_reduce", reduce="std")(
        x=f64([1e200, -1e200, 1e-200, -1e-200]), offsets=[0, 2, 4], grad_out=1
    )(out=[1e200, 1e-200], grad_x=[0.5, -0.5, 0.5, -0.5]),
    "the same in float32": call("segment_reduce", reduce="std")(
        x=f32([1e30, -1e30, 1e-30, -1e-30]), offsets=[0, 2, 4], grad_out=1
    )(out=[1e30, 1e-30], grad_x=[0.5, -0.5, 0.5, -0.5]),
    "var far from 0": call("segment_reduce", reduce="var")(
        x=f64([2**52, 2**52, 2**52 + 1]), offsets=[0, 3], grad_out=1
    )(out=[2 / 9], grad_x=[-2 / 9, -2 / 9, 4 / 9]),
    "var of too few rows": call("segment_reduce", reduce="var", correction=1)(
        x=f32([7, 1, 2, 3]), segment_ids=[0, 2, 2, 2], grad_out=1
    )(out=[nan, 0, 1], grad_x=[nan, -1, 0, 1]),
    "a product of zeros and of nothing": call("segment_reduce", reduce="prod", ignore_index=7)(
        x=f32([0, 3, nan, 2]), segment_ids=[0, 0, 7, 2], grad_out=1
    )(out=[0, 1, 2], grad_x=[3, 0, 0, 1]),
    "the first of the ties": call("segment_reduce", reduce="min", ties="first")(
        x=f32([[1, inf], [1, inf], [0, nan]]), segment_ids=[2, 2, 0], grad_out=1
    )(out=[[0, nan], [0, 0], [1, inf]], grad_x=[[1, 1], [0, 0], [1, 1]]),
    "argmax of an empty segment": call("segment_argmax", num_segments=3)(
        x=f32([-2, -1, -1, -inf]), segment_ids=[0, 0, 0, 2]
    )(out=i64([1, -1, 3])),
    "argmax of integers that floats confuse": call("segment_argmax")(
        x=u64([1, 2**64 - 2, 2**64 - 1]), offsets=[0, 3]
    )(out=i64([2])),
    "argmin of no rows": call("segment_argmin", num_segments=2)(x=f32([]), segment_ids=i64([]))(
        out=i64([-1, -1])
    ),
    "top k of a short segment": call("segment_topk", k=2)(
        x=f32([1, 5, 5, 2]), segment_ids=[0, 0, 0, 1], grad_out=[[1, 2], [3, nan]]
    )(out=[[5, 5], [2, -inf]], out_index=[[1, 2], [3, -1]], grad_x=[0, 1, 2, 3]),
    "top k of masks, zeros and NaN": call("segment_topk", k=5)(
        x=f32([-inf, -0.0, 0, nan]), offsets=[0, 4]
    )(out=[[nan, 0, 0, -inf, -inf]], out_index=[[3, 1, 2, 0, -1]]),
    "top k of integers, by name": call("segment_topk", k=2, compact=True)(
        x=u8([3, 200, 7]), segment_ids=["b", "a", "b"]
    )(out=u8([[200, 0], [7, 3]]), out_index=[[1, -1], [2, 0]], out_ids=["a", "b"]),
    "CSR pointers": call("segment_reduce", reduce="mean")(
        x=f32([1, 3, 8]), offsets=[0, 2, 2, 3], grad_out=1
    )(out=[2, 0, 8], grad_x=[0.5, 0.5, 1]),
    "pointers to no segment": call("segment_reduce")(x=f32([]), offsets=[0])(out=f32([])),
    "padding rows": call("segment_reduce", ignore_index=-1)(
        x=f32([1, nan, 2]), segment_ids=[0, -1, 0], grad_out=1
    )(out=[3], grad_x=[1, 0, 1]),
    "padding alone": call("segment_reduce", reduce="std", ignore_index=-1)(
        x=f32([nan]), segment_ids=[-1], grad_out=1
    )(out=f32([]), grad_x=[0]),
    "a padding id that the ids' type cannot hold": call("segment_reduce", ignore_index=-1)(
        x=f32([1]), segment_ids=u8([255])
    )(out=[0] * 255 + [1]),
    "padding in a group-by": call("segment_reduce", reduce="max", compact=True, ignore_index=0)(
        x=f32([1, nan, 2]), segment_ids=[5, 0, -5], grad_out=1
    )(out=[2, 1], out_ids=[-5, 5], out_counts=[1, 1], grad_x=[1, 0, 1]),
    "padding in a softmax": call("segment_softmax", ignore_index=-1)(
        x=f32([0, nan, 0]), segment_ids=[4, -1, 4], grad_out=[1, nan, 0]
    )(out=[0.5, 0, 0.5], grad_x=[0.25, 0, -0.25]),
    "string ids": call("segment_softmax")(x=f32([0, 7, 0]), segment_ids=["b", "a", "b"])(
        out=[0.5, 1, 0.5]
    ),
    "a group-by of days": call("segment_argmax", compact=True)(
        x=f32([1, 2, 4]), segment_ids=np.array(["2020-01-02", "1900-01-01", "2020-01-02"], "M8[D]")
    )(out=[1, 2], out_ids=np.array(["1900-01-01", "2020-01-02"], "M8[D]")),
    "a type with no rows": call("segment_matmul")(
        x=f32([[1], [2]]), segment_ids=[2, 0], weight=f32([[[3]], [[4]], [[5]]]), grad_out=1
    )(out=[[5], [6]], grad_x=[[5], [3]], grad_weight=[[[2]], [[0]], [[1]]]),
    "a product over no features": call("segment_matmul")(
        x=np.zeros((2, 0), f32), offsets=[0, 2], weight=np.zeros((1, 0, 1), f32), grad_out=1
    )(out=[[0], [0]]),
    "duplicate entries are one": call("sparse_matmul", reduce="max")(
        indices=[[0, 0, 0], [0, 1, 0]],
        values=f32([2, 3, 2]),
        shape=[2, 2],
        x=f32([1, 1]),
        grad_out=1,
    )(out=[4, 0], grad_values=[1, 0, 1], grad_x=[4, 0]),
    "one number for all entries": call("sparse_matmul", reduce="mean")(
        indices=[[0, 0], [0, 1]], values=2.0, shape=[1, 2], x=f16([[1], [3]]), grad_out=1
    )(out=f16([[4]]), grad_values=2, grad_x=f16([[1], [1]])),
    "a matrix with no entries": call("sparse_matmul")(
        indices=np.zeros((2, 0), i64), values=f32([]), shape=[2, 1], x=f32([nan]), grad_out=1
    )(out=[0, 0], grad_x=[0]),
}

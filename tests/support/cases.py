"""Inputs with known answers: the faults that other libraries have had, and corners of the API."""

from typing import NamedTuple

import numpy as np
from numpy import inf, nan

from app.errors import Code
from app.tensors import dtype_named

f16, f32, f64 = np.float16, np.float32, np.float64
i8, i32, i64, u8, u64 = np.int8, np.int32, np.int64, np.uint8, np.uint64


def bf16(values):
    return np.asarray(values, dtype_named("bfloat16"))


class Case(NamedTuple):
    op: str
    params: dict
    body: dict
    # Results by name, or the code of the refusal. An expected array also fixes the dtype.
    expected: dict | Code


def call(op, **params):
    def with_body(**body):
        return lambda code=None, **results: Case(op, params, body, code or results)

    return with_body


_MATRIX = {
    "indices": [[0, 0, 0, 1, 1], [0, 3, 4, 1, 3]],
    "values": f32([11, 14, 15, 22, 24]),
    "shape": [2, 5],
}

SOFTMAX = {
    "the gradient of a confident cross-entropy": call("log_softmax")(
        x=f32([[0, -10], [0, -25]]), grad_out=[[1, 0], [1, 0]]
    )(grad_x=[[4.5397869e-5, -4.5397869e-5], [1.3887944e-11, -1.3887944e-11]]),
    "the same from its saved result": call("log_softmax_backward")(
        out=f32([-1.3887944e-11, -25]), grad_out=[1, 0]
    )(grad_x=[1.3887944e-11, -1.3887944e-11]),
    "a wide gradient of a half result": call("softmax_backward", dtype="float32")(
        out=f16([0.5, 0.5]), grad_out=f32([1e5, 0])
    )(grad_x=f32([25000, -25000])),
    "a mask spoils no gradient": call("log_softmax")(x=f32([0, -inf, 0]), grad_out=[1, 2, 4])(
        out=[-0.6931472, -inf, -0.6931472], grad_x=[-2.5, 2, 0.5]
    ),
    "an infinite gradient at a mask": call("softmax")(x=f32([0, -inf, 0]), grad_out=[1, inf, 0])(
        grad_x=[0.25, 0, -0.25]
    ),
    "a row masked wholly": call("softmax", masked="zero")(
        x=f32([[-inf, -inf], [0, 0]]), grad_out=[[1, 2], [1, 0]]
    )(out=[[0, 0], [0.5, 0.5]], grad_x=[[0, 0], [0.25, -0.25]]),
    "a column masked wholly, in logs": call("log_softmax", masked="zero", axis=0)(
        x=f32([[-inf, 0], [-inf, -inf]]), grad_out=[[1, 2], [3, 4]]
    )(out=[[-inf, 0], [-inf, -inf]], grad_x=[[0, -4], [0, 4]]),
    "NaN stays in its row": call("softmax")(x=f32([[nan, 0], [inf, 0], [-inf, -inf], [0, 0]]))(
        out=[[nan, nan], [nan, nan], [nan, nan], [0.5, 0.5]]
    ),
    "NaN among masks is no masked row": call("softmax", masked="zero")(x=f32([-inf, nan]))(
        out=[nan, nan]
    ),
    "large equal inputs": call("log_softmax")(x=f32(np.full(4, 3e8)))(
        out=np.full(4, f32(-1.3862944))
    ),
    "the whole range": call("softmax")(x=f32([3e38, -3e38]))(out=[1, 0]),
    "accuracy near 0": call("log_softmax")(x=f32([0, -25]))(out=[-1.3887944e-11, -25]),
    "a difference that rounds": call("softmax")(x=f32([3e-6, -70]))(out=[1, 3.9754378e-31]),
    "a subnormal result": call("softmax")(x=f64([0, -730]))(out=[1, 9.226315e-318]),
    "never clipped": call("log_softmax")(x=f32([0, -200, -1000]))(out=[0, -200, -1000]),
    "a long half row": call("log_softmax")(x=f16(np.zeros(70000)))(
        out=np.full(70000, f16(-11.15625))
    ),
    "half in, float32 out": call("softmax", dtype="float32")(x=bf16([1, 1, 1]), grad_out=[9, 0, 0])(
        out=f32([1 / 3] * 3), grad_x=bf16([2, -1, -1])
    ),
    "integers with a dtype": call("softmax", dtype="float64")(x=[7, 7])(out=f64([0.5, 0.5])),
    "integers without": call("softmax")(x=[7, 7])(Code.INVALID_DTYPE),
    "0-d": call("softmax")(x=f32(3), grad_out=5)(out=1, grad_x=0),
    "size 0": call("softmax")(x=f32(np.zeros((2, 3, 0))), grad_out=1)(
        out=np.zeros((2, 3, 0), f32), grad_x=np.zeros((2, 3, 0), f32)
    ),
    "no such axis": call("softmax", axis=2)(x=f32([[1]]))(Code.INVALID_PARAMETER),
    "grad_out of another shape": call("softmax")(x=f32([1, 2]), grad_out=[1])(Code.INVALID_SHAPE),
    "backward from the saved result": call("softmax_backward")(
        out=f32([0.25, 0.75]), grad_out=[1, 0]
    )(grad_x=[0.1875, -0.1875]),
    "backward of a masked row": call("log_softmax_backward", masked="zero")(
        out=f32([[-inf, -inf], [0, -inf]]), grad_out=[[1, 2], [3, 4]]
    )(grad_x=[[0, 0], [-4, 4]]),
    "segments far apart": call("segment_softmax")(x=f32([900, 900, 1]), segment_ids=[0, 0, 1])(
        out=[0.5, 0.5, 1]
    ),
    "ids at both ends of int64": call("segment_softmax")(
        x=f32([5, 1, 5]), segment_ids=[2**63 - 1, -(2**63), 2**63 - 1]
    )(out=[0.5, 1, 0.5]),
}

SPARSE = {
    "too many sparse dimensions": call("sparse_softmax")(
        indices=np.zeros((2000, 2), i64), values=f32([1, 2]), shape=np.ones(2000, i64)
    )(Code.INVALID_SHAPE),
    "by rows": call("sparse_softmax", axis=1)(**_MATRIX)(
        out=[0.013212887, 0.26538793, 0.72139918, 0.11920292, 0.88079708]
    ),
    "by columns": call("sparse_softmax", axis=0)(**_MATRIX)(out=[1, 4.5397869e-5, 1, 1, 0.9999546]),
    "a negative axis, backward": call("sparse_softmax", axis=-1)(
        indices=[[0, 0], [0, 1]], values=f32([1, 1]), shape=[2, 2], grad_out=[1, 0]
    )(out=[0.5, 0.5], grad_values=[0.25, -0.25]),
    "duplicates": call("sparse_softmax")(
        indices=[[2, 0, 2]], values=f32([1, 3, 2]), shape=[4], grad_out=[1, 0]
    )(out=[0.5, 0.5], out_indices=[[2, 0]], grad_values=[0.25, -0.25, 0.25]),
    "duplicates whose sum passes float16": call("sparse_softmax")(
        indices=[[0, 0, 1]], values=f16([60000, 60000, 1]), shape=[2]
    )(out=f16([1, 0])),
    "grad_out that ignores duplicates": call("sparse_softmax")(
        indices=[[2, 0, 2]], values=f32([1, 3, 2]), shape=[4], grad_out=[1, 0, 0]
    )(Code.INVALID_SHAPE),
    "a gradient of another pattern": call("sparse_softmax")(
        indices=[[0, 1]], values=f32([0, 0]), shape=[4], grad_out_indices=[[3, 1]], grad_out=[9, 1]
    )(grad_values=[-0.25, 0.25]),
    "a gradient of a disjoint pattern": call("sparse_softmax_backward")(
        indices=[[0, 1]], out=f32([0.5, 0.5]), shape=[4], grad_out_indices=[[3]], grad_out=[9]
    )(grad_values=[0, 0]),
    "a saved result with duplicates": call("sparse_softmax_backward")(
        indices=[[1, 1]], out=f32([0.5, 0.5]), shape=[4], grad_out=1
    )(Code.INVALID_VALUE),
    "a dense axis": call("sparse_softmax", axis=1)(
        indices=[[0, 3]], values=f32([[0, 0], [5, -inf]]), shape=[4, 2]
    )(out=[[0.5, 0.5], [1, 0]]),
    "no entries": call("sparse_softmax")(
        indices=np.zeros((2, 0), i32), values=f32([]), shape=[3, 3], grad_out=1
    )(out=f32([]), out_indices=np.zeros((2, 0), i32), grad_values=f32([])),
    "a sparse scalar": call("sparse_softmax")(
        indices=np.zeros((0, 2), i64), values=f32([1, 2]), shape=i64([])
    )(out=[1]),
    "a shape past 2^63": call("sparse_softmax", axis=2)(
        indices=[[0, 2**24, 2**24], [0, 0, 0], [1, 1, 2]],
        values=f32([1, 2, 2]),
        shape=[2**40, 2**40, 3],
    )(out=[1, 0.5, 0.5]),
    "offsets past 32 bits": call("sparse_softmax", axis=0)(
        indices=i32([[69999, 3, 69999], [69999, 69999, 5]]),
        values=f32([1, 1, 4]),
        shape=[70000, 70000],
    )(out=[0.5, 0.5, 1]),
    "an index outside the shape": call("sparse_softmax")(
        indices=[[0, 4]], values=f32([1, 1]), shape=[4]
    )(Code.INDEX_OUT_OF_RANGE),
    "dense sizes that disagree": call("sparse_softmax")(
        indices=[[0]], values=f32([[1, 1]]), shape=[4, 3]
    )(Code.INVALID_SHAPE),
}

GATHER = {
    "negative indices, both ways": call("gather")(
        x=f32([10, 20, 30]), index=[-1, 0, -1], grad_out=[1, 2, 4]
    )(out=[30, 10, 30], grad_x=[2, 0, 5]),
    "out of range": call("gather")(x=f32([5, 6]), index=[2])(Code.INDEX_OUT_OF_RANGE),
    "uint64 that is -1 as int64": call("gather")(x=f32([5, 6]), index=u64([2**64 - 1]))(
        Code.INDEX_OUT_OF_RANGE
    ),
    "out of range in an empty result": call("gather")(x=np.zeros((2, 0), f32), index=[2])(
        Code.INDEX_OUT_OF_RANGE
    ),
    "an empty axis": call("gather")(x=f32([]), index=[0])(Code.INDEX_OUT_OF_RANGE),
    "int8 on a longer axis": call("gather")(x=np.arange(300), index=i8([-1, 127]))(out=[299, 127]),
    "a smaller index": call("gather", axis=1)(
        x=f32([[1, 2, 3], [4, 5, 6]]), index=[[2, 2]], grad_out=1
    )(out=[[3, 3]], grad_x=[[0, 0, 2], [0, 0, 0]]),
    "a larger index": call("gather", axis=1)(x=f32([[1, 2]]), index=[[0], [1]])(Code.INVALID_SHAPE),
    "padding": call("gather", ignore_index=-100)(
        x=f32([5, nan]), index=[0, -100], grad_out=[1, inf]
    )(out=[5, 0], grad_x=[1, 0]),
    "padding that is a valid index": call("gather", ignore_index=-1)(x=f32([5, 6]), index=[-1, 1])(
        out=[0, 6]
    ),
    "the size itself is no padding": call("gather", ignore_index=-1)(x=f32([5, 6]), index=[2])(
        Code.INDEX_OUT_OF_RANGE
    ),
    "take with a 0-d index": call("take", axis=1)(x=[[True, False]], index=-1)(out=[False]),
}

SCATTER = {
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

SEGMENT = {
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

TENSORDOT = {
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
}

ARITHMETIC = {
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

_CORNERS = {"x": f32([-inf, -1, 0, 2, inf]), "grad_out": 1}

ACTIVATIONS = {
    "relu's corners": call("relu")(x=f32([-inf, 0, 2, nan]), grad_out=[nan, 1, 1, 1])(
        out=[0, 0, 2, nan], grad_x=[0, 0, 1, 1]
    ),
    "leaky_relu's corners": call("leaky_relu")(**_CORNERS)(
        out=[-inf, -0.01, 0, 2, inf], grad_x=[0.01, 0.01, 0.01, 1, 1]
    ),
    "elu's corners": call("elu")(**_CORNERS)(
        out=[-1, -0.63212056, 0, 2, inf], grad_x=[0, 0.36787944, 1, 1, 1]
    ),
    "log's corners": call("log")(**_CORNERS)(
        out=[nan, nan, -inf, 0.69314718, inf], grad_x=[0, -1, inf, 0.5, 0]
    ),
    "sqrt's corners": call("sqrt")(**_CORNERS)(
        out=[nan, nan, 0, 1.41421356, inf], grad_x=[nan, nan, inf, 0.35355339, 0]
    ),
    "exp's ends": call("exp")(x=f32([-inf, -200, 88.5, 89, inf, nan]))(
        out=[0, 0, 2.72308783e38, inf, inf, nan]
    ),
    "elu near 0 and in its tail": call("elu")(x=f32([-1e-20, -30]), grad_out=1)(
        out=[-1e-20, -1], grad_x=[1, 9.35762297e-14]
    ),
    "tanh near 0 and in its tails": call("tanh")(x=f32([1e-20, -15, inf]), grad_out=1)(
        out=[1e-20, -1, 1], grad_x=[1, 3.74304919e-13, 0]
    ),
    "sigmoid's tails": call("sigmoid")(x=f32([-inf, -30, 30]), grad_out=1)(
        out=[0, 9.35762297e-14, 1], grad_x=[0, 9.35762297e-14, 9.35762297e-14]
    ),
    "dropout of nothing": call("dropout", p=0)(x=f32([nan, 3]), grad_out=2)(
        out=[nan, 3], grad_x=[2, 2]
    ),
    "dropout of all": call("dropout", p=1)(x=f32([nan, 3]), grad_out=inf)(
        out=[0, 0], grad_x=[0, 0]
    ),
}

TOTALS = {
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

LAYOUT = {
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
}

CASES = SOFTMAX | SPARSE | GATHER | SCATTER | SEGMENT | TENSORDOT
CASES |= ARITHMETIC | ACTIVATIONS | TOTALS | LAYOUT

"""Sparse softmax."""

import numpy as np
from numpy import inf

from app.errors import Code
from tests.support.cases import call, f16, f32, i32, i64

_MATRIX = {
    "indices": [[0, 0, 0, 1, 1], [0, 3, 4, 1, 3]],
    "values": f32([11, 14, 15, 22, 24]),
    "shape": [2, 5],
}

CASES = {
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

"""Gathers."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f32, i8, u64

CASES = {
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

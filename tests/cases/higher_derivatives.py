"""Masks, ties, zero factors and tails, in forward mode and at the second order."""

import numpy as np
from numpy import inf

from app.errors import Code
from tests.support.cases import bf16, call, f16, f32, f64, i32

_ROW = {"x": f64([0, -inf, 0]), "tangent_x": [1, 5, 0], "grad_out": [1, 0, 0]}
_MASKED = {"x": f32([-inf, -inf]), "tangent_x": [1, 2], "grad_out": [3, 4]}
_QUARTERS = {"tangent_out": [0.25, 0, -0.25], "tangent_grad_x": [0, 0, 0]}
_ONES = {"grad_out": 1, "tangent_x": 1}

CASES = {
    "log-sum far apart": call("log_softmax")(
        x=f64([-800, 1600]), tangent_x=[1, 1], grad_out=[1, 0]
    )(tangent_grad_x=[0, 0]),
    "a mask, twice": call("softmax")(**_ROW)(**_QUARTERS),
    "a mask in a segment, twice": call("segment_softmax")(**_ROW, segment_ids=[7] * 3)(**_QUARTERS),
    "a mask among stored values, twice": call("sparse_softmax")(
        indices=[[0, 2, 5]],
        values=_ROW["x"],
        shape=[9],
        tangent_values=[1, 5, 0],
        grad_out=[1, 0, 0],
    )(tangent_out=[0.25, 0, -0.25], tangent_grad_values=[0, 0, 0]),
    "a mask in logs, twice": call("log_softmax")(**_ROW)(
        tangent_out=[0.5, 4.5, -0.5], tangent_grad_x=[-0.25, 0, 0.25]
    ),
    "an infinite tangent and gradient at a mask": call("softmax")(
        x=f32([0, -inf, 0]), tangent_x=[1, inf, 0], grad_out=[1, inf, 0]
    )(**_QUARTERS),
    "a row masked wholly, twice": call("softmax", masked="zero")(**_MASKED)(
        tangent_out=[0, 0], tangent_grad_x=[0, 0]
    ),
    "a row masked wholly in logs, twice": call("log_softmax", masked="zero")(**_MASKED)(
        tangent_out=[0, 0], tangent_grad_x=[0, 0]
    ),
    "the curvature of a confident cross-entropy": call("log_softmax")(
        x=f32([0, -25]), tangent_x=[1, 0], grad_out=[1, 0]
    )(tangent_out=[1.3887944e-11, -1], tangent_grad_x=[-1.3887944e-11, 1.3887944e-11]),
    "two zero factors": call("scatter", reduce="prod")(
        x=f64([2]), index=[0, 0], src=f64([0, 0]), tangent_src=[1, 0], grad_out=1
    )(tangent_out=[0], tangent_grad_src=[0, 2]),
    "three zero factors": call("scatter", reduce="prod")(
        x=f16([0]), index=[0, 0], src=f16([0, 0]), tangent_src=1, tangent_x=1, grad_out=1
    )(tangent_out=f16([0]), tangent_grad_src=f16([0, 0]), tangent_grad_x=f16([0])),
    "a product that underflows, twice": call("scatter", reduce="prod")(
        x=f32([[1e-30]]), index=[0, 0], src=f32([[1e-30], [1e30]]), tangent_x=1, grad_out=1
    )(tangent_out=[[1]], tangent_grad_src=[[1e30], [1e-30]]),
    "ties share a tangent": call("segment_reduce", reduce="max", num_segments=2)(
        x=f32([3, 3, -inf]), segment_ids=[0, 0, 0], tangent_x=[1, 2, inf], grad_out=1
    )(tangent_out=[1.5, 0], tangent_grad_x=[0, 0, 0]),
    "ties that each take all": call("segment_reduce", reduce="min", ties="all")(
        x=bf16([3, 3]), segment_ids=[0, 0], tangent_x=[1, 2]
    )(tangent_out=bf16([3])),
    "an overwritten value has no tangent": call("scatter")(
        x=f32([1, 1]), index=[0, 0], src=f32([2, 3]), tangent_x=[inf, 5], tangent_src=[inf, 7]
    )(tangent_out=[7, 5]),
    "the tails of tanh": call("tanh")(x=f32([20, -20, inf]), **_ONES)(
        tangent_grad_x=[-3.3986834e-17, 3.3986834e-17, 0]
    ),
    "the tails of sigmoid": call("sigmoid")(x=f32([50, -50, -inf]), **_ONES)(
        tangent_grad_x=[-1.9287499e-22, 1.9287499e-22, 0]
    ),
    "the tails of elu": call("elu")(x=f32([-50, 1e30, -inf, inf]), **_ONES)(
        tangent_out=[1.9287499e-22, 1, 0, 1], tangent_grad_x=[1.9287499e-22, 0, 0, 0]
    ),
    "no gradient, times a slope that overflows": call("exp")(x=f32([100]), grad_out=0, tangent_x=0)(
        grad_x=[0], tangent_out=[0], tangent_grad_x=[0]
    ),
    "a direction that leaves out what overflows": call("divide")(
        a=f32([1]), b=f32([2.0**-70]), grad_out=1, tangent_a=1, tangent_b=0
    )(tangent_out=[2.0**70], tangent_grad_a=[0]),
    "whole powers at 0": call("pow")(a=f64([0] * 4), b=f64([0, 1, 2, 3]), grad_out=1, tangent_a=1)(
        grad_a=[0, 1, 0, 0], grad_b=[0] * 4, tangent_grad_a=[0, 0, 2, 0]
    ),
    "infinite powers": call("pow")(a=f32([0.5, inf]), b=f32([inf, -1]), grad_out=1)(
        out=[0, 0], grad_a=[0, 0], grad_b=[0, 0]
    ),
    "a number is not rounded to half first": call("multiply")(a=f16([2**-9, 0]), b=131072.0)(
        out=f16([256, 0])
    ),
    "nor is a divisor": call("divide")(a=f16([256]), b=131072.0, grad_out=256, tangent_a=256)(
        out=f16([2**-9]), grad_a=f16([2**-9]), tangent_out=f16([2**-9])
    ),
    "nor is one number as a tangent": call("multiply")(a=f16([1]), b=2**-9, tangent_a=131072)(
        tangent_out=f16([256])
    ),
    "the tangent of a backward op": call("softmax_backward")(
        out=f64([0.25, 0.75]), grad_out=f64([1, 0]), tangent_grad_out=[0, 1]
    )(tangent_grad_x=[-0.1875, 0.1875]),
    "the tangent of nothing": call("softmax")(x=np.zeros((0, 2)), **_ONES)(
        tangent_grad_x=np.zeros((0, 2))
    ),
    "a tangent of another shape": call("exp")(x=f32([1, 2]), tangent_x=[1])(Code.INVALID_SHAPE),
    "a tangent of integers": call("relu")(x=i32([1]), tangent_x=1)(Code.INVALID_DTYPE),
    "a tangent of an absent gradient": call("exp")(x=f32([1]), tangent_grad_out=1)(
        Code.MISSING_TENSOR
    ),
}

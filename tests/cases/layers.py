"""Layer norm and losses."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import call, f16, f32, f64, u8

_ROOT = 1.5**0.5

CASES = {
    "a norm far from 0": call("layer_norm", eps=0)(x=f32([1e7, 1e7 + 1, 1e7 + 1]))(
        out=[-(2**0.5), 0.5**0.5, 0.5**0.5]
    ),
    "a norm whose squares overflow": call("layer_norm")(x=f32([[-1e30, 0, 1e30]]))(
        out=[[-_ROOT, 0, _ROOT]]
    ),
    "the same in float64": call("layer_norm")(x=f64([-1e300, 0, 1e300]))(out=[-_ROOT, 0, _ROOT]),
    "the same in float16": call("layer_norm")(x=f16([-6e4, 6e4]), bias=2.0)(out=f16([1, 3])),
    "a norm of equal values": call("layer_norm", eps=0.25)(x=f32([[0.1, 0.1]]), grad_out=[[1, 0]])(
        out=[[0, 0]], grad_x=[[1, -1]]
    ),
    "a norm over two axes": call("layer_norm", axis=-2, eps=0)(x=f32([[[1, 1], [3, 3]]]))(
        out=[[[-1, -1], [1, 1]]]
    ),
    "a weight of another length": call("layer_norm")(x=f32([[1, 2]]), weight=f32([1, 2, 3]))(
        Code.INVALID_SHAPE
    ),
    "a confident prediction": call("cross_entropy")(x=f32([[0, -25]]), labels=u8([0]), grad_out=1)(
        out=[1.3887944e-11], grad_x=[[-1.3887944e-11, 1.3887944e-11]]
    ),
    "a masked class": call("cross_entropy")(x=f32([[0, -inf, 0]] * 2), labels=[0, 1], grad_out=1)(
        out=[0.6931472, inf], grad_x=[[-0.5, 0, 0.5], [0.5, -1, 0.5]]
    ),
    "ignored rows hold anything": call("cross_entropy", ignore_index=-1)(
        x=f64([[nan, 1], [-inf, -inf], [0, 0]]),
        labels=[-1, -1, 0],
        grad_out=[1, inf, 1],
        tangent_x=[[1.0, 0.0]] * 3,
    )(
        out=[0, 0, np.log(2)],
        grad_x=[[0, 0], [0, 0], [-0.5, 0.5]],
        tangent_out=[0, 0, -0.5],
        tangent_grad_x=[[0, 0], [0, 0], [0.25, -0.25]],
    ),
    "a label below 0": call("cross_entropy")(x=f32([[1, 2]]), labels=[-1])(Code.INDEX_OUT_OF_RANGE),
    "a large label": call("cross_entropy")(x=f32([[1, 2]]), labels=[2])(Code.INDEX_OUT_OF_RANGE),
    "too many labels": call("cross_entropy")(x=f32([[1, 2]]), labels=[0, 1])(Code.INVALID_SHAPE),
    "a logit of 0": call("binary_cross_entropy")(
        x=f32([0, 0, 200]), labels=f32([0, 1, 0]), grad_out=1, tangent_x=1.0
    )(out=[0.6931472, 0.6931472, 200], grad_x=[0.5, -0.5, 1], tangent_grad_x=[0.25, 0.25, 0]),
    "sure logits": call("binary_cross_entropy")(
        x=f32([inf, -inf, inf, 50]), labels=f32([1, 0, 0, 1]), grad_out=1
    )(out=[0, 0, inf, 1.9287499e-22], grad_x=[0, 0, 1, -1.9287499e-22]),
}

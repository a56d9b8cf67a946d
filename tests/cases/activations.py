"""Element-wise ops of one tensor."""

import numpy as np
from numpy import inf, nan

from tests.support.cases import call, f32

_CORNERS = {"x": f32([-inf, -1, 0, 2, inf]), "grad_out": 1}

CASES = {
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
    "softplus in the tails": call("softplus")(x=f32([100, -50, inf, -inf]), grad_out=1)(
        out=[100, 1.9287499e-22, inf, 0], grad_x=[1, 1.9287499e-22, 1, 0]
    ),
    "gelu in the tail": call("gelu")(x=f32([-10]), grad_out=1)(
        out=[-7.6198530e-23], grad_x=[-7.6184001e-22]
    ),
    **{
        f"{op} {params} far out": call(op, **params)(
            x=f32([-inf, -3e38, 3e38, inf, nan]), grad_out=1, tangent_x=1.0
        )(out=[0, 0, 3e38, inf, nan], grad_x=[0, 0, 1, 1, nan], tangent_grad_x=[0, 0, 0, 0, nan])
        for op, params in (("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"}))
    },
    "erf far out": call("erf")(x=f32([-inf, 3e38, nan]), grad_out=1, tangent_x=1.0)(
        out=[-1, 1, nan], grad_x=[0, 0, nan], tangent_grad_x=[0, 0, nan]
    ),
    "the sine of huge angles": call("sin")(x=f32([2.0**100, 1, inf]))(
        out=[np.sin(2.0**100), np.sin(1), nan]
    ),
}

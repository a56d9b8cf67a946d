"""Extremes, spreads and norms along axes."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import bf16, call, f16, f32, f64, i8, i64, u64

_NOTHING = np.zeros((0, 2), f32)
_MASK = np.array([[True, False], [True, True]])

CASES = {
    "NaN is the greatest": call("max", axis=(1,))(x=f32([[1, nan, nan], [-inf] * 3]), grad_out=6)(
        out=[nan, -inf], grad_x=[[0, 3, 3], [2, 2, 2]]
    ),
    "the least of a long row": call("min")(x=f32([3] * 40 + [-1, -1]), grad_out=1)(
        out=f32(-1), grad_x=[0] * 40 + [0.5, 0.5]
    ),
    "the greatest uint64": call("max")(x=u64([1, 2**64 - 1]))(out=u64(2**64 - 1)),
    "the least of flags": call("min", axes=(1,))(x=_MASK)(out=np.array([False, True])),
    "the greatest of nothing": call("max", axis=(0,))(x=_NOTHING)(Code.INVALID_SHAPE),
    "the greatest of no rows": call("max", axis=(1,))(x=_NOTHING)(out=f32([])),
    "the first NaN": call("argmin", axis=(1,))(x=bf16([[1, nan, nan], [2, 1, 1]]))(out=i64([1, 1])),
    "the place among masks": call("argmax")(x=f32([[-inf, -inf]]))(out=i64(0)),
    "both spellings": call("sum", axis=(0,), axes=(0,))(x=f32([1]))(Code.INVALID_PARAMETER),
    "no such axis": call("std", axis=(1,))(x=f32([1]))(Code.INVALID_PARAMETER),
    "flags are counted": call("sum", axis=(0,))(x=_MASK)(out=i64([2, 1])),
    "the share of flags": call("mean")(x=_MASK)(out=f64(0.75)),
    "all of nothing": call("all", axis=(0,))(x=_NOTHING)(out=np.array([True, True])),
    "any of values that cancel": call("any")(x=f32([1, -1]))(out=np.True_),
    "a variance far from 0": call("var")(x=f32([1e7, 1e7 + 1, 1e7 + 1]), grad_out=1)(
        out=2 / 9, grad_x=[-4 / 9, 2 / 9, 2 / 9]
    ),
    "a variance of halves": call("var")(x=f16([-300] + [0] * 98 + [300]))(out=f16(1800)),
    "too few for the correction": call("var", correction=1)(x=f32([5]))(out=nan),
    "the spread of nothing": call("std", axis=(0,))(x=_NOTHING)(out=[nan, nan]),
    "equal values": call("std")(x=f64([0.1] * 7), grad_out=1, tangent_x=np.arange(7.0))(
        out=0, grad_x=[0] * 7, tangent_out=0, tangent_grad_x=[0] * 7
    ),
    "a spread whose square overflows": call("std")(x=f32([-1e30, 1e30]), grad_out=1)(
        out=1e30, grad_x=[-0.5, 0.5]
    ),
    "a norm at 0": call("vector_norm", axes=(1,))(x=f32([[0, 0], [3, 4]]), grad_out=1)(
        out=[0, 5], grad_x=[[0, 0], [0.6, 0.8]]
    ),
    "norms whose squares leave the range": call("vector_norm", axis=(1,))(
        x=f64([[3e300, 4e300], [3e-300, 4e-300]]), grad_out=1
    )(out=[5e300, 5e-300], grad_x=[[0.6, 0.8]] * 2),
    "another norm": call("vector_norm", ord=3)(x=f32([1]))(Code.INVALID_PARAMETER),
    "a log-sum of masks, near 0 and far": call("logsumexp", axis=(1,))(
        x=f32([[-inf, -inf], [0, -25], [1000, 1000]]), grad_out=1
    )(out=[-inf, 1.3887944e-11, 1000.6931472], grad_x=[[0, 0], [1, 1.3887944e-11], [0.5, 0.5]]),
    "a log-sum of masks, twice": call("logsumexp", axis=(1,))(
        x=f64([[-inf, -inf, -inf], [0, -inf, 0]]), grad_out=1, tangent_x=[[1.0, 5, 0]] * 2
    )(tangent_out=[0, 0.5], tangent_grad_x=[[0, 0, 0], [0.25, 0, -0.25]]),
    "a log-sum of infinities": call("logsumexp")(x=f32([inf, 1, inf]))(out=inf),
    "a log-sum of nothing": call("logsumexp", axis=(0,))(x=_NOTHING)(out=[-inf, -inf]),
    "a running sum does not stall": call("cumsum")(x=f16([2048, 1, 1, 1, 1]))(
        out=f16([2048, 2049, 2050, 2051, 2052])
    ),
    "a running sum of wide slices": call("cumsum", axis=0)(x=np.ones((3, 600), f32), grad_out=1)(
        out=[[n] * 600 for n in (1, 2, 3)], grad_x=[[n] * 600 for n in (3, 2, 1)]
    ),
    "a running sum wraps": call("cumsum")(x=i8([100, 100]))(out=i8([100, -56])),
    "a running count": call("cumsum", axis=0)(x=_MASK)(out=i64([[1, 0], [2, 1]])),
}

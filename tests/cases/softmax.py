"""Dense softmax."""

import numpy as np
from numpy import inf, nan

from app.errors import Code
from tests.support.cases import bf16, call, f16, f32, f64

CASES = {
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

"""Softmax: dense, sparse, and from a saved result."""

import numpy as np

from tests.support.sampling import (
    Sample,
    largest,
    sampler,
)


def softmax_params(draw):
    return {"masked": draw.pick("nan", "zero")}


def softmax_scale(sample, name, expected):
    return 0 if name == "out" else max(largest(expected), largest(sample.tensors["grad_out"]))


@sampler("softmax", "log_softmax", scale=softmax_scale, floats_only=True)
def softmax(draw, op):
    x = draw.values(draw.shape((0, 1, 2, 2, 3, 3, 4)))
    params = {"axis": draw.axis(x.ndim), **softmax_params(draw)}
    return {"x": x}, params


@sampler("sparse_softmax", "sparse_log_softmax", scale=softmax_scale, floats_only=True)
def sparse_softmax(draw, op):
    values = draw.values(draw.shape((1, 1, 2, 3)))
    sizes = [draw.pick(3, len(values) + 1, 2**40) for _ in range(draw.pick(1, 2, 2, 3))]
    indices = np.stack([draw.ids(len(values), size).astype(np.int64) for size in sizes])
    if draw.pick(True, False):
        indices = np.unique(indices, axis=1)
        values = values[: indices.shape[1]]
    shape = np.array([*sizes, *values.shape[1:]])
    return {"indices": indices, "values": values, "shape": shape}, {
        "axis": draw.axis(len(shape)),
        **softmax_params(draw),
    }


@sampler(
    "softmax_backward", "log_softmax_backward", "sparse_softmax_backward",
    "sparse_log_softmax_backward", scale=softmax_scale,
)  # fmt: skip
def backward(draw, op):
    forward = op.removesuffix("_backward")
    given, params = (sparse_softmax if "sparse" in op else softmax)(draw, forward)
    saved = Sample(forward, given, params).run("numpy")
    tensors = {"out": saved["out"], "grad_out": draw.rng.standard_normal(saved["out"].shape)}
    if "out_indices" in saved:
        tensors |= {"indices": saved["out_indices"], "shape": given["shape"]}
    return tensors, params

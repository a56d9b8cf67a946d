"""Layer norm and losses."""

import numpy as np

from tests.support.sampling import of_all_tensors, sampler


@sampler("layer_norm", scale=of_all_tensors)
def layer_norm(draw, op):
    width = draw.pick(5, 8, 19)
    x = draw.values((*draw.rows(width), width))
    shape = x.shape[draw.pick(-1, -1, -2) :]
    names = draw.pick((), ("weight",), ("weight", "bias"))
    return {"x": x, **{name: draw.values(shape) for name in names}}, {"eps": draw.pick(1e-5, 0.1)}


@sampler("cross_entropy")
def cross_entropy(draw, op):
    classes = draw.pick(1, 2, 7)
    rows = draw.rows(classes, (0, 1, 1, 2))
    labels, ignored = draw.ids(rows, classes), draw.pick(-100, 0, 9)
    if draw.pick(True, False):
        labels = np.where(draw.rng.random(rows) < 0.3, ignored, labels.astype(np.int64))
    return {"x": draw.values((*rows, classes)), "labels": labels}, {"ignore_index": ignored}


def _slope_scale(sample, name, expected):
    """A probability is taken from its label."""
    return name != "out" and of_all_tensors(sample, name, expected)


@sampler("binary_cross_entropy", scale=_slope_scale)
def binary_cross_entropy(draw, op):
    x = draw.values(draw.shape((0, 1, 2)))
    labels = np.asarray(draw.rng.random(x.shape))
    return {"x": x, "labels": np.asarray(draw.pick(labels, labels.round()), draw.dtype)}, {}

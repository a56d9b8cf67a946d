"""Calls that cross the borders of the segment kernels' tiles, parts and heaps."""

import numpy as np

from tests.support.sampling import Sample


def _ids(rng, lengths, shuffled):
    """Segments of these lengths, and then some padding."""
    ids = np.repeat([*range(len(lengths)), -1], [*lengths, 70])
    return rng.permutation(ids) if shuffled else ids


def products(lengths, depth, width, dtype, shuffled):
    rng = np.random.default_rng(0)
    ids = _ids(rng, lengths, shuffled)
    shapes = {"x": (len(ids), depth), "weight": (len(lengths), depth, width)}
    shapes["grad_out"] = (len(ids), width)
    # Small integers add up exactly, so one term that is lost or taken twice shows.
    tensors = {name: rng.integers(-3, 4, shape).astype(dtype) for name, shape in shapes.items()}
    tensors["x"][ids < 0] = tensors["grad_out"][ids < 0] = np.nan
    return Sample("segment_matmul", tensors | {"segment_ids": ids}, {"ignore_index": -1})


def leaders(lengths, k, width, shuffled):
    rng = np.random.default_rng(0)
    ids = _ids(rng, lengths, shuffled)
    x = (rng.standard_normal((len(ids), width)) * 9).round().astype(np.float32)
    x[rng.integers(len(x), size=3), 0] = np.nan
    if width > 1:
        return Sample("segment_argmin", {"x": x, "segment_ids": ids}, {"ignore_index": -1})
    return Sample("segment_topk", {"x": x[:, 0], "segment_ids": ids}, {"ignore_index": -1, "k": k})


def assert_exactly_the_reference(sample, device):
    found = sample.run(device)
    for name, expected in sample.run("numpy").items():
        np.testing.assert_array_equal(found[name], expected, name)

"""The CPU's kernels for short slices and groups, which random calls of an op seldom reach."""

import numpy as np
import pytest

from app.tensors import FLOATS
from tests.support.reference import compare_with_reference
from tests.support.sampling import Draw, Sample, with_gradient


def _compare(sample):
    return compare_with_reference(sample, "cpu")


def _short_slices(draw):
    """Mostly short ones, with a long one here and there."""
    lengths = draw.rng.integers(1, draw.pick(1, 2, 8, 9), 75, endpoint=True)
    lengths[draw.rng.random(75) < draw.pick(0, 0.05)] = 40
    rows = np.repeat(np.arange(75), lengths)
    indices = np.stack([rows, np.arange(rows.size)])
    tensors = {
        "indices": draw.pick(indices, draw.rng.permutation(indices, axis=1)),
        "values": draw.values((rows.size,)),
        "shape": np.array([75, rows.size]),
    }
    op = draw.pick("sparse_softmax", "sparse_log_softmax")
    return Sample(op, tensors, {"axis": 1, "masked": draw.pick("nan", "zero")})


@pytest.mark.parametrize("dtype", FLOATS)
def test_short_slices_that_share_a_vector(dtype):
    for seed in range(60):
        sample = with_gradient(draw := Draw(seed, dtype, wild=True), _short_slices(draw))
        given = {"out": _compare(sample)["out"], **sample.tensors}
        del given["values"]
        _compare(Sample(f"{sample.op}_backward", given, sample.params))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_equal_slices_have_equal_bits_wherever_they_lie(op, dtype):
    """Eight short ones share a vector, and the ninth is left over."""
    rng = np.random.default_rng(0)
    for length in [*range(1, 10)] * 10:
        x, grad_out = np.tile(rng.standard_normal((2, 1, length), dtype), (1, 9, 1))
        for result in Sample(op, {"x": x, "grad_out": grad_out}, {}).run().values():
            assert len({row.tobytes() for row in result}) == 1


def test_a_short_slice_is_summed_in_float64():
    x, grad_out = np.tile(np.float32([[[0, 0, 0]], [[1e8, 1, -1e8]]]), (1, 9, 1))
    found = Sample("log_softmax", {"x": x, "grad_out": grad_out}, {}).run()
    np.testing.assert_allclose(found["grad_x"][:, 1], 2 / 3, rtol=1e-6)


def _lone_rows(draw):
    """Most positions get one row, and many of its values tie with the position's own."""
    x = draw.values((40, draw.pick(2, 8, 19, 32)))
    index = draw.rng.permutation(np.append(np.arange(36), [0, 0]))
    src = np.where(draw.rng.random((38, 1)) < 0.3, x[index], draw.values(x[index].shape))
    params = {"reduce": draw.pick("sum", "mean", "max", "min")}
    if draw.pick(True, False):
        params["ties"] = draw.pick("split", "all")
        return Sample("segment_reduce", {"x": src, "segment_ids": index}, params)
    params |= {"include_self": draw.pick(True, False), "broadcast": True}
    return Sample("scatter", {"x": x, "index": index[:, None], "src": src}, params)


@pytest.mark.parametrize("dtype", FLOATS)
def test_groups_of_one_row(dtype):
    for seed in range(100):
        _compare(with_gradient(draw := Draw(seed, dtype, wild=True), _lone_rows(draw)))

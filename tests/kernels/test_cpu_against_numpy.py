"""The tuned back end gives what the reference gives, on seeded random calls."""

import numpy as np
import pytest

from app.tensors import FLOATS, INTEGERS
from tests.support import samples
from tests.support.reference import compare_with_reference
from tests.support.samples import Draw, Sample

FAMILIES = (*samples.DIFFERENTIABLE, samples.backward)


def _compare(sample):
    return compare_with_reference(sample, "cpu")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_small_calls(family, dtype):
    for seed in range(100):
        wild = family is not samples.tensordot
        _compare(samples.with_gradient(Draw(seed, dtype, wild), family))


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
        sample = samples.with_gradient(Draw(seed, dtype, wild=True), _short_slices)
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
        _compare(samples.with_gradient(Draw(seed, dtype, wild=True), _lone_rows))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("family", samples.ON_INTEGERS)
def test_integers(family, dtype):
    for seed in range(60):
        _compare(family(Draw(seed, dtype, wild=True, large=seed == 0)))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_large_calls_and_their_bits_on_any_number_of_threads(family, seed):
    dtype = ("float32", "float32", "float64", "bfloat16")[seed % 4]
    wild = seed % 3 == 0 and family is not samples.tensordot
    sample = samples.with_gradient(Draw(seed, dtype, wild, large=True), family)
    found = _compare(sample)
    for threads in (1, 5):
        for name, value in sample.run(threads=threads).items():
            assert value.tobytes() == found[name].tobytes(), f"{name} on {threads} threads"


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("family", samples.DIFFERENTIABLE)
def test_a_result_is_the_same_when_asked_for_alone(family, device):
    for seed in range(60):
        sample = samples.with_gradient(Draw(seed, "float32", wild=True), family)
        for name, value in sample.run(device).items():
            alone = sample.run(device, outputs=(name,))
            assert list(alone) == [name]
            np.testing.assert_array_equal(alone[name], value)

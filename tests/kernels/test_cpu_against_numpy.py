"""The tuned back end gives what the reference gives, on seeded random calls."""

import numpy as np
import pytest

from app.tensors import FLOATS, INTEGERS, is_float
from tests.support import samples
from tests.support.compute import assert_close
from tests.support.samples import Draw

FAMILIES = (*samples.DIFFERENTIABLE, samples.backward)


def _largest(array):
    magnitudes = np.abs(array.astype(np.float64))
    return magnitudes[np.isfinite(magnitudes)].max(initial=0)


def _cancelling_scale(sample, name, expected):
    """Where terms of both signs are added, the error follows their size and not the sum's."""
    if not is_float(expected.dtype):
        return 0
    if sample.op == "tensordot":
        magnitudes = {name: np.abs(tensor) for name, tensor in sample.tensors.items()}
        return _largest(sample.replacing(**magnitudes).run("numpy")[name])
    if "softmax" in sample.op and name != "out":
        return max(_largest(expected), _largest(sample.tensors["grad_out"]))
    if name == "grad_src" and sample.params["broadcast"]:
        return _largest(expected)
    # The reference sums in a type with only 11 bits more than float64.
    sums = sample.op in ("gather", "take") or sample.params.get("reduce") in ("sum", "mean")
    if sums and expected.dtype == np.float64:
        return _largest(expected)
    # A subnormal number has fewer digits.
    return float(np.finfo(np.float32 if expected.dtype.kind == "V" else expected.dtype).tiny)


def _compare(sample):
    found, expected = sample.run("cpu"), sample.run("numpy")
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        label = f"{name} of {sample.op} {sample.params}"
        assert_close(found[name], value, label, _cancelling_scale(sample, name, value))
    return found


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_small_calls(family, dtype):
    for seed in range(150):
        wild = family is not samples.tensordot
        _compare(samples.with_gradient(Draw(seed, dtype, wild), family))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("family", samples.ON_INTEGERS)
def test_integers(family, dtype):
    for seed in range(60):
        _compare(family(Draw(seed, dtype, wild=True, large=seed == 0)))


@pytest.mark.parametrize("seed", range(16))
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

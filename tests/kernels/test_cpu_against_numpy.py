"""The tuned back end gives what the reference gives, on seeded random calls of every op."""

import numpy as np
import pytest

from app.ops import OPS
from app.tensors import FLOATS, INTEGERS
from tests.samples import SAMPLERS, samplers
from tests.support.reference import compare_with_reference


@pytest.mark.parametrize(("op", "dtype"), samplers(*FLOATS))
def test_small_calls(op, dtype, seeds):
    # An element-wise op has no kernel of its own, and each new broadcast compiles one.
    usual = 2 if OPS[op].elementwise else 6
    for seed in seeds(usual * (3 if dtype == "float32" else 1), 100):
        compare_with_reference(SAMPLERS[op].sample(seed, dtype, wild=True), "cpu")


@pytest.mark.parametrize(("op", "dtype"), samplers(*INTEGERS))
def test_integers(op, dtype, seeds, pytestconfig):
    if op == "segment_topk" and dtype != "int64" and not pytestconfig.getoption("--all-ops"):
        pytest.skip("its kernel is slow to compile, so the other integers need --all-ops")
    for seed in seeds(2 if OPS[op].elementwise else 6, 60):
        compare_with_reference(SAMPLERS[op].sample(seed, dtype, True, large=seed == 5), "cpu")


@pytest.mark.parametrize(("op", "dtype"), samplers("float32"))
def test_large_calls_and_their_bits_on_any_number_of_threads(op, dtype, seeds):
    for seed in seeds(1 if OPS[op].elementwise else 2, 8):
        dtype = ("float32", "float32", "float64", "bfloat16")[seed % 4]
        sample = SAMPLERS[op].sample(seed, dtype, wild=seed % 3 == 0, large=True)
        found = compare_with_reference(sample, "cpu")
        for threads in (1, 5):
            for name, value in sample.run(threads=threads).items():
                assert value.tobytes() == found[name].tobytes(), f"{name} on {threads} threads"


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize(("op", "dtype"), samplers("float32"))
def test_a_result_is_the_same_when_asked_for_alone(op, dtype, device, seeds):
    for seed in seeds(2, 60):
        sample = SAMPLERS[op].sample(seed, dtype, wild=True)
        for name, value in sample.run(device).items():
            alone = sample.run(device, outputs=(name,))
            assert list(alone) == [name]
            np.testing.assert_array_equal(alone[name], value)

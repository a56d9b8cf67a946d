"""Every op's first, second and third derivatives, in forward and in reverse mode."""

import numpy as np
import pytest

from app.ops import OPS
from app.tensors import is_float
from tests.samples import SAMPLERS
from tests.support.derivatives import (
    as_a_step,
    check_against_differences,
    check_forward_against_reverse,
    check_tangents_against_reference,
    has_derivatives,
    with_tangents,
)

SMOOTH = [op for op, sampler in SAMPLERS.items() if sampler.smooth and has_derivatives(op)]


def test_every_op_has_a_sampler():
    assert set(SAMPLERS) == set(OPS), "register one with @sampler in tests/samples"


@pytest.mark.parametrize("op", SMOOTH)
def test_derivatives_are_the_slopes(op, seeds):
    checked = 0
    for seed in seeds(12, 200):
        sample = SAMPLERS[op].sample(seed)
        # A rounding to a narrower type hides a small step.
        if sample.params.get("dtype") in (None, "float64"):
            moving, found = check_against_differences(sample, seed)
            if OPS[op].differentiable and "grad_out" in sample.tensors:
                check_forward_against_reverse(moving, found, OPS[op].results[:1])
            checked += any(name.startswith("tangent_") for name in found)
    assert checked or not any(each.dtype == np.float64 for each in found.values())


@pytest.mark.parametrize("op", SMOOTH)
def test_a_grad_step_has_two_more_derivatives(op, seeds):
    for seed in seeds(4, 60):
        sample = SAMPLERS[op].sample(seed)
        if "grad_out" in sample.tensors and sample.params.get("dtype") in (None, "float64"):
            program, outputs = as_a_step(sample, seed)
            check_forward_against_reverse(*check_against_differences(program, seed), outputs)


@pytest.mark.parametrize("op", SMOOTH)
def test_a_tangent_is_like_its_tensor_for_halves_and_empty_sizes_too(op, seeds):
    for seed in seeds(3, 60):
        sample = SAMPLERS[op].sample(seed, ("float16", "bfloat16", "float32")[seed % 3], wild=True)
        calls = [sample, as_a_step(sample, seed)[0]] if "grad_out" in sample.tensors else [sample]
        for call in calls:
            found = with_tangents(call, seed).run("numpy")
            for name, value in call.run("numpy").items():
                assert found[name].dtype == value.dtype
                if is_float(value.dtype):
                    tangent = found[f"tangent_{name}"]
                    assert (tangent.dtype, tangent.shape) == (value.dtype, value.shape)


@pytest.mark.parametrize("op", SMOOTH)
def test_the_cpu_gives_the_same_tangents(op, seeds):
    for seed in seeds(2, 40):
        check_tangents_against_reference(SAMPLERS[op].sample(seed), seed, "cpu")

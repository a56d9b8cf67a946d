"""Each gradient is the derivative of its value, along a random direction, in float64."""

import numpy as np
import pytest

from app.kernels import DEVICES
from tests.support import samples
from tests.support.samples import Draw

STEP = 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", samples.DIFFERENTIABLE)
def test_gradient_is_the_derivative(family, device):
    for seed in range(80):
        draw = Draw(seed)
        sample = samples.with_gradient(draw, family)
        results = sample.run(device)
        gradients = {name[5:]: value for name, value in results.items() if name[:5] == "grad_"}
        assert gradients

        for name, gradient in gradients.items():
            direction = draw.rng.standard_normal(gradient.shape)
            ahead, behind = (
                sample.replacing(**{name: sample.tensors[name] + step * direction}).run(device)
                for step in (STEP, -STEP)
            )
            weights = sample.tensors["grad_out"]
            slope = np.sum((ahead["out"] - behind["out"]) * weights) / (2 * STEP)
            rounding = 1e-9 * np.sum(np.abs(results["out"] * weights))
            assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=rounding), (
                f"grad_{name} of {sample.op} {sample.params}, seed {seed}"
            )

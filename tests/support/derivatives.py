"""Checks of derivatives that need no known answer. They work in float64, in random directions."""

import json

import numpy as np
import pytest

from app.engine import Program
from app.ops import OPS
from app.tensors import is_float
from tests.support.sampling import Sample, largest

STEP = 1e-6


def has_derivatives(op):
    return any(name.startswith("tangent_") for name in OPS[op].tensors)


def as_a_step(sample, seed):
    """A program that gives the op's gradients from `grad` steps, so each check goes an order up."""
    tensors = {f"in_{name}": each for name, each in sample.tensors.items()}
    inputs = {name: f"in_{name}" for name in sample.tensors}
    seeds = {"grad_out": inputs.pop("grad_out")} if OPS[sample.op].differentiable else {}
    steps = [{"name": "y", "op": sample.op, "inputs": inputs, "params": sample.params}]
    moving = [name for name in inputs.values() if is_float(tensors[name].dtype)]
    steps += [
        {"name": f"by_{name}", "op": "grad", "inputs": {"of": "y", "wrt": name, **seeds}}
        for name in moving
    ]
    outputs = {f"by_{name}": f"by_{name}" for name in moving}
    text = json.dumps({"inputs": list(tensors), "steps": steps, "outputs": outputs})
    rng = np.random.default_rng([seed, 2])
    tensors |= {f"grad_by_{name}": rng.standard_normal(tensors[name].shape) for name in moving}
    return Sample(Program(text), tensors, {}), list(outputs)


def with_tangents(sample, seed):
    """Every floating tensor moves, `grad_out` too."""
    rng = np.random.default_rng([seed, 1])
    moving = {name: each for name, each in sample.tensors.items() if is_float(each.dtype)}
    return sample.replacing(
        **{f"tangent_{name}": rng.standard_normal(each.shape) for name, each in moving.items()}
    )


def _tangents_in(tensors):
    return {n[len("tangent_") :]: t for n, t in tensors.items() if n.startswith("tangent_")}


def check_against_differences(sample, seed, device="numpy"):
    """The tangent of a result is its first derivative, and that of a gradient is the second."""
    moving = with_tangents(sample, seed)
    directions, found = _tangents_in(moving.tensors), moving.run(device)
    ahead, behind = (
        sample.replacing(**{n: sample.tensors[n] + step * d for n, d in directions.items()})
        for step in (STEP, -STEP)
    )
    ahead, behind = ahead.run(device), behind.run(device)
    for name in (name for name, value in ahead.items() if value.dtype == np.float64):
        # A constant, such as the -inf of an empty segment, has no slope.
        with np.errstate(invalid="ignore"):
            slope = np.where(np.isfinite(found[name]), ahead[name] - behind[name], 0) / (2 * STEP)
        np.testing.assert_allclose(
            np.where(np.isnan(found[name]), 0, found[f"tangent_{name}"]),
            slope,
            rtol=1e-5,
            atol=1e-8 * max(1, largest(found[name]), largest(slope)),
            equal_nan=False,
            err_msg=f"tangent_{name} of {sample.op} {sample.params}, seed {seed}",
        )
    return moving, found


def check_forward_against_reverse(moving, found, outputs=("out",)):
    """Both give the product of the outputs' gradients, the Jacobian and the tangents."""
    given = moving.tensors
    forward = [given[f"grad_{name}"] * found[f"tangent_{name}"] for name in outputs]
    reverse = [
        found[f"grad_{name}"] * tangent
        for name, tangent in _tangents_in(given).items()
        if f"grad_{name}" in found
    ]
    rounding = 1e-12 * (1 + sum(np.nansum(np.abs(each)) for each in (*forward, *reverse)))
    expected = pytest.approx(sum(map(np.sum, reverse)), rel=0, abs=rounding, nan_ok=True)
    assert sum(map(np.sum, forward)) == expected, f"{moving.op} {moving.params}"


def check_tangents_against_reference(sample, seed, device):
    moving = with_tangents(sample, seed)
    found, expected = moving.run(device), moving.run("numpy")
    assert list(found) == list(expected)
    for name, value in expected.items():
        if value.dtype != np.float64:
            continue
        label = f"{name} of {sample.op} {sample.params}, seed {seed}"
        bound = 1e-12 * max(1, largest(value))
        np.testing.assert_allclose(found[name], value, rtol=1e-11, atol=bound, err_msg=label)

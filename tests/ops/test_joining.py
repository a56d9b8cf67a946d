"""What random calls cannot show of the ops that join others in a program."""

import itertools

import numpy as np
import pytest

from app.kernels import DEVICES
from app.tensors import BOOL, FLOATS, INTEGERS, NUMBERS, dtype_named
from tests.support.compute import run
from tests.support.graphs import graph
from tests.support.reference import compare_with_reference
from tests.support.sampling import Sample


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 88.7), ("float64", 709.7)])
@pytest.mark.parametrize("op", ["elu", "tanh", "sigmoid", "exp", "log", "sqrt"])
def test_functions_are_accurate_over_their_range(op, dtype, reach):
    rng = np.random.default_rng(0)
    anywhere = np.exp(rng.uniform(-1.15 * reach, reach, 50_000))
    x = np.concatenate([rng.uniform(-reach, reach, 50_000), rng.uniform(-3, 3, 50_000)])
    x = np.concatenate([x, anywhere, -anywhere]).astype(dtype)
    with np.errstate(all="ignore"):
        compare_with_reference(Sample(op, {"x": x, "grad_out": np.ones_like(x)}, {}), "cpu")


def _mask(seed, name="dropout", p=0.5, dtype="float32", device="cpu", shape=(200_000,)):
    x = np.ones(shape, dtype_named(dtype))
    program = graph("x", name, **{name: ("dropout", "x", {"p": p, "seed": seed})})
    return run(program, {"x": x}, device)["out"].ravel() != 0


def test_the_dropout_mask_follows_from_seed_name_and_position_alone():
    mask = _mask(7)
    for dtype, device in itertools.product(FLOATS, DEVICES):
        assert (_mask(7, dtype=dtype, device=device, shape=(700, 3, 37)) == mask[:77_700]).all()


@pytest.mark.parametrize("p", [0.01, 0.3, 0.999])
def test_dropout_drops_its_share_and_scales_the_rest(p):
    x = np.random.default_rng(0).uniform(1, 2, 200_000)
    results = run("dropout", {"x": x, "grad_out": x}, p=p)
    kept = results["out"] != 0
    assert abs(kept.mean() - (1 - p)) < 4 * np.sqrt(p * (1 - p) / x.size)
    np.testing.assert_allclose(results["out"][kept], x[kept] / (1 - p), rtol=1e-15)
    np.testing.assert_array_equal(results["grad_x"], results["out"])


def test_dropout_masks_of_neighbouring_seeds_names_and_positions_are_unrelated():
    masks = [_mask(seed, name) for seed in (-1, 0, 1, 2) for name in ("drop1", "drop2")]
    shifted = [np.roll(mask, shift) for mask in masks for shift in (0, 1, 2, 8)]
    correlations = np.corrcoef(shifted) - np.eye(len(shifted))
    assert abs(correlations).max() < 4.5 / np.sqrt(masks[0].size)


@pytest.mark.parametrize("target", INTEGERS)
@pytest.mark.parametrize("source", FLOATS)
def test_a_cast_to_integers_clamps(source, target):
    limits = np.iinfo(target)
    edges = [sign * 2.0**power for sign in (1, -1) for power in (7, 8, 15, 16, 31, 32, 63, 64)]
    with np.errstate(over="ignore"):
        x = np.array([*edges, 0.9, -0.9, 100.5, np.inf, -np.inf]).astype(dtype_named(source))
    expected = [int(min(max(value, limits.min), limits.max)) for value in x.astype(float).tolist()]
    # Long enough for the threads to share it.
    out = run("cast", {"x": np.tile(x, 4000)}, dtype=target)["out"]
    assert out[-len(x) :].tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_every_dtype_casts_to_every_other(device):
    for source, target in itertools.product((*NUMBERS, BOOL), repeat=2):
        out = run("cast", {"x": np.array([0, 1], dtype_named(source))}, device, dtype=target)["out"]
        assert out.dtype == dtype_named(target) and out.astype(float).tolist() == [0, 1]

"""Holds the special functions and their slopes to 40 digits of mpmath's."""

from functools import cache

import mpmath as mp
import numpy as np

from tests.support.compute import assert_close, run


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def _tanh_gelu(x):
    return x * _sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


# The op, its parameters, its value, its slope, and how far from 0 both are normal numbers in
# float32 and in float64.
FUNCTIONS = {
    "sin": ("sin", {}, mp.sin, mp.cos, (3e38, 1e308)),
    "cos": ("cos", {}, mp.cos, lambda x: -mp.sin(x), (3e38, 1e308)),
    "erf": ("erf", {}, mp.erf, lambda x: 2 * mp.exp(-x * x) / mp.sqrt(mp.pi), (9, 26)),
    "softplus": ("softplus", {}, lambda x: mp.log1p(mp.exp(x)), _sigmoid, (87, 700)),
    "silu": ("silu", {}, lambda x: x * _sigmoid(x), None, (87, 700)),
    "gelu": ("gelu", {}, lambda x: x * mp.ncdf(x), None, (12.8, 37)),
    "gelu by tanh": ("gelu", {"approximate": "tanh"}, _tanh_gelu, None, (9.9, 12)),
}


@cache
def _table(name, dtype):
    _, _, value, slope, reaches = FUNCTIONS[name]
    reach, rng = reaches[dtype == "float64"], np.random.default_rng(0)
    zeros = np.pi / 2 * rng.integers(1, 10**6, 40) if reach > 1e3 else []
    sizes = [*np.geomspace(1e-20, reach, 50), *rng.uniform(0, min(reach, 100), 70), *zeros]
    x = np.array([*sizes, *np.negative(sizes), *rng.uniform(-3, 3, 60)], dtype)
    with mp.workdps(40):
        points = [mp.mpf(float(each)) for each in x]
        values = np.array([float(value(each)) for each in points])
        slopes = np.array(
            [float(slope(each) if slope else mp.diff(value, each)) for each in points]
        )
    return x, values, slopes


def check_accuracy(name, dtype, device):
    (op, params, _, slope, _), (x, values, slopes) = FUNCTIONS[name], _table(name, dtype)
    found = run(op, {"x": x, "grad_out": 1}, device, **params)
    assert_close(found["out"], values, "out")
    # The slope of a gated `x` is a difference, which passes through 0 near -1.
    cancels = (x > -2.5) & (x < 0) & (slope is None)
    assert_close(found["grad_x"][~cancels], slopes[~cancels], "grad_x")
    assert_close(found["grad_x"][cancels], slopes[cancels], "grad_x", scale=0.25)

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from app.errors import Code, Problem
from gradwire._subscripts import subscript
from tests.samples.subscripts import random_key
from tests.support.compute import run
from tests.support.sampling import Draw


def test_random_keys_pick_what_numpy_picks(seeds):
    for seed in seeds(500, 5000):
        draw = Draw(seed, wild=seed % 4 == 0)
        shape = draw.shape((0, 1, 2, 3, 4, 4))
        x, key = np.arange(np.prod(shape), dtype=float).reshape(shape), random_key(draw, shape)
        indices, params = subscript(key, lambda each: False)
        found = run("getitem", {"x": x, "grad_out": 1, **indices}, "numpy", key=params["key"])
        assert_array_equal(found["out"], x[key], strict=True, err_msg=f"{shape} {key}")
        uses = np.bincount(np.ravel(x[key]).astype(int), minlength=x.size)
        assert_array_equal(found["grad_x"], uses.reshape(shape))


@pytest.mark.parametrize("key", ["1.5", "0,,0", "...,...", "*", "_:", "::0", "1:2:3:4", "_"])
def test_a_wrong_key_is_refused(key):
    with pytest.raises(Problem) as refusal:
        run("getitem", {"x": np.ones((2, 2))}, "numpy", key=key)
    assert refusal.value.code is Code.INVALID_PARAMETER


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.uint64])
@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_the_ops_on_bits(dtype, device):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 37)).astype(dtype)
    for op in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        found = run(op, {"a": a, "b": b}, device)["out"]
        assert_array_equal(found, getattr(np, op)(a, b), strict=True)
    assert_array_equal(run("bitwise_invert", {"x": a}, device)["out"], ~a, strict=True)

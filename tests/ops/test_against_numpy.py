"""Ops with exact results agree with NumPy, and special functions with exact arithmetic."""

import itertools
import operator

import numpy as np
import pytest

from app.kernels import DEVICES
from app.tensors import INTEGERS
from tests.samples import SAMPLERS
from tests.support.compute import assert_results, run
from tests.support.exact import FUNCTIONS, check_accuracy


def _along(op, x, axes, keepdims):
    if not op.startswith("arg") or axes is None:
        return getattr(np, op)(x, axes, keepdims=keepdims)
    axes = sorted(axis % x.ndim for axis in axes)
    last = np.moveaxis(x, axes, range(-len(axes), 0))
    out = getattr(np, op)(last.reshape(*last.shape[: x.ndim - len(axes)], -1), -1)
    return np.expand_dims(out, axes) if keepdims else out


PEERS = {
    **dict.fromkeys(
        ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and",
         "logical_or", "logical_not", "isnan", "isfinite", "floor_divide", "remainder", "maximum",
         "minimum", "sign", "abs", "negative"),
        lambda op, **tensors: getattr(np, op)(*tensors.values()),
    ),
    **dict.fromkeys(("max", "min", "argmax", "argmin", "any", "all"), _along),
    "nonzero": lambda op, x: np.stack(np.nonzero(x)),
    "size": lambda op, x, axis: np.size(x, axis),
    "arange": lambda op, start, stop, step: np.arange(start, stop, step),
    "full": lambda op, shape, value, dtype: np.full(shape, value, dtype),
}  # fmt: skip


@pytest.mark.parametrize("op", PEERS)
def test_the_reference_agrees_with_numpy(op):
    for seed in range(60):
        sample = SAMPLERS[op].sample(seed, ("float64", "int8", "uint64")[seed % 3], wild=True)
        tensors = {name: x for name, x in sample.tensors.items() if name != "grad_out"}
        with np.errstate(all="ignore"):
            expected = np.asarray(PEERS[op](op, **tensors, **sample.params))
        assert_results(sample.run("numpy", outputs=("out",)), {"out": expected})


def test_einsum_of_integers():
    for seed in range(60):
        sample = SAMPLERS["einsum"].sample(seed, "int64")
        expected = np.einsum(sample.params["equation"], *sample.tensors.values())
        assert_results(sample.run("numpy"), {"out": np.asarray(expected)})


_RELATIONS = {"less": operator.lt, "equal": operator.eq, "greater_equal": operator.ge}
_NUMBERS = (
    2, 2.0, 2.5, -0.5, -1, 300, -129, 2**53 + 1, 2.0**53, 2**63 - 1, 2**63, 2.0**63, -(2.0**63),
    2**64 - 1, 2.0**64, -1e30, np.inf, np.nan,
)  # fmt: skip


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_compared_with_any_number_as_in_python(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, -1, 0, 2, 3, 44, 2**53, 2**53 + 1, 2**63]
    values = [value for value in values if limits.min <= value <= limits.max]
    x, device = np.array(values, dtype), "cpu" if dtype in ("uint8", "int64") else "numpy"
    for (op, holds), number in itertools.product(_RELATIONS.items(), _NUMBERS):
        found = run(op, {"a": x, "b": number}, device)["out"]
        assert found.tolist() == [holds(value, number) for value in values], (op, number)
        found = run(op, {"a": number, "b": x}, "numpy")["out"]
        assert found.tolist() == [holds(number, value) for value in values], (op, number)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_accuracy_over_the_whole_range(name, dtype, device):
    check_accuracy(name, dtype, device)

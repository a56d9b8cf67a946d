"""Holds a back end to what the reference gives."""

import numpy as np

from app.tensors import is_float
from tests.support.compute import assert_close

_ADDING = ("add", "multiply", "divide", "where", "sum", "mean")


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
    if sample.op in _ADDING:
        # A float64 sum has no wider type, and a broadcast's gradient sums rounded terms.
        tensors = {n: np.abs(t) if is_float(t.dtype) else t for n, t in sample.tensors.items()}
        params = {n: abs(value) if n == "alpha" else value for n, value in sample.params.items()}
        summed = name != "out" and expected.size < sample.tensors["grad_out"].size
        if summed or (expected.dtype == np.float64 and sample.op in ("add", "sum", "mean")):
            return _largest(sample._replace(tensors=tensors, params=params).run("numpy")[name])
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


def compare_with_reference(sample, device):
    found, expected = sample.run(device), sample.run("numpy")
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        label = f"{name} of {sample.op} {sample.params}"
        assert_close(found[name], value, label, _cancelling_scale(sample, name, value))
    return found

"""Holds a back end to what the reference gives."""

import numpy as np

from app.tensors import is_float
from tests.samples import SAMPLERS
from tests.support.compute import assert_close


def _cancelling_scale(sample, name, expected):
    if not is_float(expected.dtype):
        return 0
    # A subnormal number has fewer digits.
    tiny = float(np.finfo(np.float32 if expected.dtype.kind == "V" else expected.dtype).tiny)
    return max(tiny, SAMPLERS[sample.op].scale(sample, name, expected))


def compare_with_reference(sample, device):
    found, expected = sample.run(device), sample.run("numpy")
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        label = f"{name} of {sample.op} {sample.params}"
        assert_close(found[name], value, label, _cancelling_scale(sample, name, value))
    return found

"""A slice of rows is a view, so any kernel may meet an address that is not aligned."""

import numpy as np
import pytest

from tests.support.compute import assert_close, run
from tests.support.gpu import GPU
from tests.support.graphs import graph


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_kernels_take_a_view_that_starts_anywhere(dtype, emulated):
    steps = {
        "mapped": ("exp", "rows"),
        "normalised": ("softmax", "rows"),
        "picked": ("take", "rows", "ids"),
        "pooled": ("segment_reduce", "rows", "ids"),
        "greatest": ("max", "rows", {"axis": 1}),
        "multiplied": ("einsum", "rows", "rows", {"equation": "ij,kj"}),
    }
    program = graph(
        "x edges", {name: name for name in steps},
        tail=("slice", "x", {"start": 1}), rows=("reshape", "tail", {"shape": [3, 32]}),
        ids=("take", "edges", 1), **steps,
    )  # fmt: skip
    tensors = {"x": np.linspace(1, 2, 97).astype(dtype), "edges": [[0, 0, 0], [2, 0, 2]]}
    expected = run(program, tensors, "numpy")
    # A machine that is borrowed for its GPU may lack what the CPU's kernels need.
    for device in (GPU, "cpu") if emulated else (GPU,):
        for name, found in run(program, tensors, device).items():
            assert_close(found, expected[name], name)

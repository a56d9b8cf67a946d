"""A prepared run gives the bits and the errors of its launches, one by one."""

from unittest.mock import patch

import numpy as np
import pytest

from app.engine import execution
from app.errors import Code, Problem
from app.kernels.cpu import CpuBackend
from tests.support.compute import run
from tests.support.graphs import graph
from tests.support.random_programs import RandomProgram


def assert_same_bits_as_plain(program, tensors, **params):
    """Gives the number of launches that were prepared."""
    real = CpuBackend.run_prepared
    with patch.object(CpuBackend, "run_prepared", autospec=True, side_effect=real) as prepared:
        found = run(program, tensors, **params)
        count = prepared.call_count
        with patch.object(execution, "_MOST_AT_ONCE", -1):
            plain = run(program, tensors, **params)
        assert prepared.call_count == count
    for name, value in plain.items():
        assert value.tobytes() == found[name].tobytes(), name
    return count


def test_random_programs(seeds):
    prepared = 0
    for seed in seeds(12, 300):
        drawn = RandomProgram(seed)
        for n, m, s in ((6, 5, 3), (9, 7, 2)):
            prepared += assert_same_bits_as_plain(drawn.program, drawn.tensors(n, 4, m, s), m=m)
    assert prepared > 50


# Results of one shape die in turn, while a reshaped one must keep its memory to the end.
NETWORK = graph(
    "x w v index", {"out": "y", "flat": "flat"},
    rest=("slice", "x", {"start": 2}), a=("matmul", "rest", "w"), b=("tanh", "a"),
    flat=("reshape", "b", {"shape": [-1]}), c=("matmul", "b", "w"), d=("relu", "c"),
    e=("matmul", "d", "w"), f=("sin", "e"), small=("matmul", "w", "v"), g=("matmul", "f", "small"),
    y=("gather", "g", "index", {"axis": 1}),
)  # fmt: skip


def network_inputs(rows, width, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = {"x": (rows, width), "w": (width, width), "v": (width, 3), "grad_out": (rows - 2, 3)}
    tensors = {name: rng.standard_normal(shape).astype(dtype) / 4 for name, shape in shapes.items()}
    return tensors | {"index": np.array([2, 0, 0])}


# With no rows left, small, wider than a band of a product, and with some tensors that are large.
@pytest.mark.parametrize(("rows", "width"), [(2, 20), (40, 20), (30, 260), (4000, 20)])
def test_a_network_of_any_size(rows, width):
    assert assert_same_bits_as_plain(NETWORK, network_inputs(rows, width))
    tensors = network_inputs(rows, width, "float64")
    found, expected = (run(NETWORK, tensors, device) for device in ("cpu", "numpy"))
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 0, 1e-11 * abs(value).max(initial=1))


def test_a_problem_names_its_step():
    with pytest.raises(Problem, match="step y") as caught:
        run(NETWORK, network_inputs(40, 20) | {"index": np.array([2, 3, 0])})
    assert caught.value.code is Code.INDEX_OUT_OF_RANGE

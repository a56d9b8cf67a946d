"""The reverse pass, on graphs with shared, unused and repeated tensors."""

import numpy as np
import pytest

from app.kernels import DEVICES
from tests.support.compute import assert_results, run
from tests.support.graphs import graph


def test_outputs_that_are_inputs_or_the_same_step():
    program = graph("x unused", {"a": "twice", "b": "twice", "c": "x"}, twice=("add", "x", "x"))
    body = {"x": np.float32([1, 2]), "unused": np.float16([5]), "grad_a": 1, "grad_c": [10, 20]}
    expected = {"a": [2, 4], "b": [2, 4], "c": [1, 2], "grad_x": np.float32([12, 22])}
    assert_results(run(program, body), expected | {"grad_unused": np.float16([0])})


def test_numbers_take_the_dtype_that_they_meet():
    program = graph("x scale", "scaled", total=("sum", "x"), half=("multiply", 0.5, "total"),
                    scaled=("multiply", "half", "x"))  # fmt: skip
    results = run(program, {"x": np.float32([1, 3]), "scale": 1, "grad_out": 1})
    assert_results(results, {"out": np.float32([2, 6]), "grad_x": np.float32([4, 4])})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["sparse_softmax", "sparse_log_softmax"])
def test_a_gradient_passes_a_sparse_step_with_duplicates(op, device):
    body = {"indices": [[2, 0, 2]], "values": np.float32([1, 3.5, 2]), "shape": [4]}
    program = graph(
        "indices values shape", {"out": "doubled", "where": "p.out_indices"},
        p=(op, "indices", "values", "shape"), doubled=("multiply", "p", 2),
    )  # fmt: skip
    results = run(program, body | {"grad_out": [1, 0]}, device)
    alone = run(op, body | {"grad_out": [2, 0]}, device)
    assert_results(results, {"where": [[2, 0]], "grad_values": alone["grad_values"]})


def test_a_mask_spoils_no_gradient_further_up():
    program = graph("x", "total", log=("log_softmax", "x", {"masked": "zero"}),
                    p=("exp", "log"), total=("sum", "p"))  # fmt: skip
    x = np.float32([[0, -np.inf], [-np.inf, -np.inf]])
    assert_results(run(program, {"x": x, "grad_out": 1}), {"out": 1, "grad_x": np.zeros_like(x)})


def test_a_gradient_passes_a_backward_op():
    program = graph("y g", "back.grad_x", back=("softmax_backward", "y", "g"))
    results = run(program, {"y": [0.25, 0.75], "g": [1.0, 0.0], "grad_out": [1, 0]})
    expected = {"out": [0.1875, -0.1875], "grad_y": [0.5, 0], "grad_g": [0.1875, -0.1875]}
    assert_results(results, expected)

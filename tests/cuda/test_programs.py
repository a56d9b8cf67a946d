"""Graphs on the CUDA back end."""

import numpy as np

from tests.support.compute import assert_close, run
from tests.support.gpu import GPU
from tests.support.graphs import attention, attention_inputs, random_graph
from tests.support.products import SHAPES, check_matmul


def test_random_graphs():
    for seed in range(30):
        program, tensors = random_graph(seed)
        expected = run(program, tensors, "numpy")
        for name, value in run(program, tensors, GPU).items():
            assert_close(value, expected[name], f"{name}, seed {seed}", scale=100)


def test_fused_is_as_unfused():
    tensors = attention_inputs(dtype="float32")
    expected = run(attention({"also": "messages"}), tensors, GPU)
    for name, value in run(attention(), tensors, GPU).items():
        assert_close(value, expected[name], name, scale=np.abs(expected[name]).max())


def test_matmul():
    for shapes in SHAPES:
        check_matmul(shapes, GPU)

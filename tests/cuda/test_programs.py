"""Graphs on the CUDA back end."""

import numpy as np
import pytest

from tests.support.compute import assert_close, check_case, run
from tests.support.gpu import GPU
from tests.support.graphs import attention, attention_inputs
from tests.support.products import SHAPES, check_matmul
from tests.support.program_cases import PROGRAM_CASES
from tests.support.random_programs import RandomProgram, assert_same


@pytest.mark.parametrize("name", PROGRAM_CASES)
def test_known_answer(name):
    check_case(PROGRAM_CASES[name], GPU)


def test_random_programs(seeds):
    for seed in seeds(5, 100):
        drawn = RandomProgram(seed)
        tensors = drawn.tensors()
        found, expected = (run(drawn.program, tensors, device, m=5) for device in (GPU, "numpy"))
        assert_same(found, expected, seed)


def test_fused_is_as_unfused():
    tensors = attention_inputs(dtype="float32")
    expected = run(attention({"also": "messages"}), tensors, GPU)
    for name, value in run(attention(), tensors, GPU).items():
        assert_close(value, expected[name], name, scale=np.abs(expected[name]).max())


def test_matmul():
    for shapes in SHAPES:
        check_matmul(shapes, GPU)

"""Sizes as numbers and as parameters, and inputs of any number."""

from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, execution, plan
from app.errors import Code, Problem
from app.kernels import DEVICES
from app.kernels.cpu import CpuBackend
from app.tensors import TensorSpec
from tests.support.compute import assert_results, run
from tests.support.graphs import graph

f32 = np.float32
ROWS = ("size", "x", {"axis": 0})


def test_one_plan_serves_all_sizes_and_knows_their_shapes():
    program = graph(
        "x ids", {"pooled": "pooled", "tail": "tail", "places": "places", "pairs": "pairs"},
        pooled=("segment_reduce", "x", "ids", {"num_segments": "@more"}),
        n=ROWS, more=("add", "n", 3), twice=("multiply", 2, "n"),
        third=("floor_divide", "twice", 3), start=("subtract", "n", "third"),
        tail=("slice", "x", {"start": "@start"}),
        places=("arange", {"stop": "@twice"}),
        pairs=("reshape", "places", {"shape": ["@n", 2]}),
    )  # fmt: skip
    with patch.object(execution, "build", side_effect=execution.build) as build:
        for n in (20, 31, 47):
            tensors = {"x": np.arange(n, dtype=f32), "ids": np.arange(n)}
            expected = {
                "pooled": np.pad(tensors["x"], (0, 3)),
                "tail": tensors["x"][n - 2 * n // 3 :],
                "places": np.arange(2 * n),
                "pairs": np.arange(2 * n).reshape(n, 2),
            }
            assert_results(run(program, tensors), expected)
            planned = plan(Call(program, {}), {k: TensorSpec.of(v) for k, v in tensors.items()})
            assert planned.results == {k: TensorSpec.of(v) for k, v in expected.items()}
    assert build.call_count == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_size_has_no_dtype_of_its_own(device):
    program = graph(
        "x k", {name: name for name in ("n", "mean", "scaled", "half", "shifted", "both", "big")},
        n=ROWS, total=("sum", "x"), mean=("divide", "total", "n"), root=("sqrt", "n"),
        scaled=("multiply", "root", "total"), half=("divide", "n", 8), shifted=("add", "n", "k"),
        both=("stack", "n", 7), big=("greater", "n", 3.5),
    )  # fmt: skip
    found = run(program, {"x": f32([1, 2, 3, 6]), "k": np.int8(5), "grad_mean": 1}, device)
    expected = {"n": np.int64(4), "mean": f32(3), "scaled": f32(24), "half": np.float64(0.5)}
    expected |= {"shifted": np.int8(9), "both": np.array([4, 7]), "big": np.True_}
    assert_results(found, expected | {"grad_x": f32([0.25] * 4)})


@pytest.mark.parametrize("device", DEVICES)
def test_a_size_that_the_data_decides(device):
    program = graph(
        "x ids", {"out": "pooled", "mean": "mean"},
        top=("max", "ids"), count=("add", "top", 2),
        pooled=("segment_reduce", "x", "ids", {"num_segments": "@count"}),
        places=("nonzero", "x"), n=("size", "places", {"axis": 1}),
        total=("sum", "x"), mean=("divide", "total", "n"),
    )  # fmt: skip
    for x, ids, out, mean in (
        ([1, 0, 3], [0, 0, 1], [1, 3, 0], 2),
        ([0, 0, 5], [0] * 3, [5, 0], 5),
    ):
        found = run(program, {"x": f32(x), "ids": ids}, device)
        assert_results(found, {"out": f32(out), "mean": f32(mean)})


@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        (("subtract", "n", 5), Code.INVALID_PARAMETER, "shape, from @s, is -2"),
        (("divide", "n", 2), Code.INVALID_PARAMETER, "shape, from @s, is 1.5"),
        (("floor_divide", "n", 0), Code.INVALID_VALUE, "divided by 0"),
        (("relu", "x"), Code.INVALID_SHAPE, "must be one number"),
        (("any", "x"), Code.INVALID_DTYPE, "is bool"),
        (("size", "made"), Code.INVALID_PROGRAM, "cycle"),
    ],
)
def test_what_is_no_size(step, code, words):
    with pytest.raises(Problem, match=words) as refusal:
        made = ("full", {"shape": ["@s"], "value": 1})
        run(graph("x", "made", n=ROWS, s=step, made=made), {"x": f32([1, 2, 3])})
    assert refusal.value.code == code


def test_parts_are_joined_by_their_numbers():
    parts = {f"x.{number}": f32([number]) for number in np.random.default_rng(0).permutation(300)}
    found = run("concat", parts | {"grad_out": 2 * np.arange(300), "tangent_x.17": 1})
    assert_results(found, {"out": np.arange(300, dtype=f32), "grad_x.299": f32([598])})
    assert np.flatnonzero(found["tangent_out"]).tolist() == [17]


@pytest.mark.parametrize("row", [("take", "edges", 1), ("slice", "edges", {"start": -1})])
def test_a_row_of_an_index_is_not_copied(row):
    program = graph("x edges", "out", row=row, out=("take", "x", "row"))
    with patch.object(CpuBackend, "empty", side_effect=AssertionError("a copy")):
        found = run(program, {"x": f32([5, 6, 7]), "edges": [[0, 0, 1], [2, 1, 2]]})
    assert found["out"].ravel().tolist() == [7, 6, 7]


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_is_0_and_1_beside_numbers(device):
    program = graph(
        "x k", {"out": "kept", "counted": "counted"},
        big=("greater", "k", 1.5), kept=("multiply", "big", "x"), counted=("add", "k", "big"),
    )  # fmt: skip
    found = run(program, {"x": np.float16([3, 4]), "k": np.int8([1, 2]), "grad_out": 1}, device)
    expected = {"out": np.float16([0, 4]), "counted": np.int8([1, 3]), "grad_x": np.float16([0, 1])}
    assert_results(found, expected)


def test_a_comparison_sees_a_half_as_it_would_be_returned():
    program = graph(
        "x", {"top": "is_top", "finite": "finite"},
        y=("multiply", "x", 1.1), top=("max", "y"), is_top=("equal", "y", "top"),
        z=("multiply", "x", 1e4), finite=("isfinite", "z"),
    )  # fmt: skip
    found = run(program, {"x": np.float16([1, 7])})
    assert_results(found, {"top": [False, True], "finite": [True, False]})


def test_layers_and_reductions_need_no_plan_for_each_number_of_rows():
    program = graph(
        "x labels", "loss",
        normed=("layer_norm", "x"), spread=("std", "normed", {"axis": 0}),
        top=("max", "normed", {"axis": 0}), both=("stack", "spread", "top"),
        mixed=("einsum", "normed", "both", {"equation": "nd,kd->nk"}),
        running=("cumsum", "mixed", {"axis": 0}), losses=("cross_entropy", "running", "labels"),
        loss=("logsumexp", "losses"),
    )  # fmt: skip
    with patch.object(execution, "build", side_effect=execution.build) as build:
        for n in (20, 31, 47):
            x = np.random.default_rng(n).standard_normal((n, 5))
            found = run(program, {"x": x, "labels": np.arange(n) % 2, "grad_out": 1}, "numpy")
            assert np.isfinite(found["grad_x"]).all()
    assert build.call_count == 1

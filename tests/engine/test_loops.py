"""Fused loops give what the same back end gives unfused, and what the reference gives."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, execute, plan
from app.errors import Code, Problem
from app.kernels import Resources, open_backend
from app.kernels.cpu import CpuBackend
from app.kernels.cpu import loops as cpu_loops
from app.kernels.interface import Cancelled, Signal
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.compute import assert_close, run
from tests.support.edge_programs import edge_program, with_tangents
from tests.support.graphs import graph
from tests.support.layers import layer_inputs, layers

LAYERS = layers(heads=2, depth=32)


@contextmanager
def unfused():
    with pytest.MonkeyPatch.context() as changes:
        changes.delattr(CpuBackend, "loop")
        yield


def counting_loops():
    return patch.object(CpuBackend, "loop", autospec=True, side_effect=CpuBackend.loop)


def assert_agree(found, expected, label, slack=1):
    """Errors follow the size of the terms, for which the largest finite result stands."""
    assert list(found) == list(expected)
    for name, value in expected.items():
        sizes = np.abs(value.astype(np.float64))
        scale = slack * sizes[np.isfinite(sizes)].max(initial=1)
        assert found[name].dtype == value.dtype
        assert_close(found[name], value, f"{name} of {label}", scale)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_to_the_second_derivative(seed):
    program, tensors = edge_program(seed)
    tensors = with_tangents(tensors) if seed % 2 else tensors
    with counting_loops() as loops:
        found = run(program, tensors)
    assert loops.called
    assert_agree(found, run(program, tensors, "numpy"), seed, slack=10)
    if seed < 6:
        with unfused():
            assert_agree(found, run(program, tensors), seed, slack=10)


@pytest.mark.parametrize("seed", range(30, 36))
def test_giant_groups_and_their_bits_on_any_number_of_threads(seed):
    program, tensors = edge_program(seed, "float32", edges=30_000)
    tensors["t"] = np.where(np.arange(30_000) % 4, 3, tensors["t"])
    tensors["t"][-1] = 8
    found = run(program, tensors)
    assert_agree(found, run(program, tensors, "numpy"), seed, slack=30)
    for threads in (1, 5):
        for name, value in run(program, tensors, threads=threads).items():
            assert value.tobytes() == found[name].tobytes(), f"{name} on {threads} threads"


@pytest.mark.parametrize("edges", [60, 20_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod", "softmax"])
def test_nan_masks_ties_and_empty_groups(reduce, dtype, edges):
    steps = {"sent": ("take", "x", "s"), "m": ("add", "sent", "e")}
    if reduce == "softmax":
        steps |= {
            "p": ("segment_softmax", "m", "t", {"masked": "zero"}),
            "q": ("multiply", "p", "e"),
        }
        steps["y"] = ("segment_reduce", "q", "t", {"num_segments": 30})
    else:
        steps["y"] = ("segment_reduce", "m", "t", {"num_segments": 30, "reduce": reduce})
    tensors = layer_inputs({"x": ("nodes", 19), "e": ("edges", 1)}, 30, edges, dtype, skew=9)
    x = tensors["x"] = tensors["x"].astype(np.float32).round().astype(tensors["x"].dtype)
    tensors["e"] = tensors["e"].astype(np.float32).round().astype(x.dtype)
    x[:, 0], x[::2, 1], x[:2, 2], x[3, 3] = -np.inf, -np.inf, np.nan, np.inf
    program = graph("x e s t", "y", **steps)
    with counting_loops() as loops:
        found = run(program, tensors)
    assert loops.called
    assert_agree(found, run(program, tensors, "numpy"), reduce, slack=3)


def test_a_fused_sum_over_edges_is_kept_in_float64():
    program = graph("x s t", "y", m=("take", "x", "s"), y=("segment_reduce", "m", "t"))
    tensors = {"x": np.float32([[1e8], [1], [-1e8]]), "s": [0, 1, 2, 1], "t": [0, 0, 0, 0]}
    assert run(program, tensors)["out"].tolist() == [[2]]


def test_a_row_that_no_edge_picks_spoils_no_gradient():
    program = graph("x s W", "y", m=("take", "x", "s"), y=("matmul", "m", "W"))
    tensors = {"x": [[1.0], [np.nan]], "s": [0, 0, 0], "W": [[2.0]], "grad_out": 1}
    found = run(program, tensors)
    assert found["grad_W"].tolist() == [[3]] and found["grad_x"].tolist() == [[6], [0]]


def test_a_bad_index_names_its_step_when_the_product_moves_before_it():
    program = graph("x s W", "y", m=("take", "x", "s"), y=("matmul", "m", "W"))
    with pytest.raises(Problem, match=r"step m \(take\): index\[1\] is 2") as refusal:
        run(program, {"x": [[1.0], [3.0]], "s": [0, 2, 0], "W": [[2.0]]})
    assert refusal.value.field == "s"


def run_within(resources, program, tensors, **variables):
    call = Call(program, program.bind("layer", {name: str(n) for name, n in variables.items()}))
    planned = plan(call, {name: TensorSpec.of(array) for name, array in tensors.items()})
    backend = open_backend("cpu", resources)
    return execute(planned, tensors, backend, lambda _, s: resources.memory.empty(s.shape, s.dtype))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gine"])
def test_no_layer_makes_a_tensor_of_edges_by_features(name):
    program, shapes = LAYERS[name]
    tensors, half = layer_inputs(shapes, nodes=100, edges=12_000), 12_000 * 64 * 4 // 2
    found = run_within(Resources(Memory(half), 2), program, tensors, nodes=100)
    with unfused():
        assert_agree(found, run(program, tensors, nodes=100), name, slack=10)
        with pytest.raises(Problem) as refusal:
            run_within(Resources(Memory(half), 2), program, tensors, nodes=100)
    assert refusal.value.code == Code.RESULT_TOO_LARGE


def test_a_cancel_is_seen_within_a_giant_group():
    program, shapes = LAYERS["gcn"]
    tensors = layer_inputs(shapes, nodes=100, edges=50_000)
    tensors["t"][:] = 0
    resources, launched = Resources(Memory(1 << 30), 2), []

    def cancel_first(team, kernel, source_of, chunks, words):
        if isinstance(kernel, cpu_loops.Loop):
            launched.append(chunks)
            resources.signals[Signal.CANCEL] = True
        real(team, kernel, source_of, chunks, words)

    real = cpu_loops.Team.launch_generated
    with patch.object(cpu_loops.Team, "launch_generated", cancel_first), pytest.raises(Cancelled):
        run_within(resources, program, tensors, nodes=100)
    # The flag is read before each chunk, and the one group is many of them.
    assert len(launched) == 1 and launched[0] > 10

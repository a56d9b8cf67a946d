"""The fused op does what gather, multiply and segment_reduce do."""

import numpy as np
import pytest

from app.errors import Problem
from app.kernels import DEVICES
from app.ops.messages import POOLED_MESSAGES, fits
from app.tensors import FLOAT32, FLOATS, INT64, TensorSpec
from tests.support.compute import assert_results, run
from tests.support.messages import compare_with_unfused, draw_graph, fused
from tests.support.samples import Draw

EXAMPLE = {
    name: np.array(values, int if name in ("index", "segment_ids") else np.float32)
    for name, values in POOLED_MESSAGES.example.body.items()
}


@pytest.mark.parametrize("device", DEVICES)
def test_the_example(device):
    assert_results(fused(EXAMPLE, device), POOLED_MESSAGES.example.reply)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_random_graphs(dtype, device):
    for seed in range(50):
        compare_with_unfused(draw_graph(Draw(seed, dtype, wild=seed % 3 == 0)), device)


@pytest.mark.parametrize("seed", range(6))
def test_busy_segments_and_their_bits_on_any_number_of_threads(seed):
    tensors = draw_graph(Draw(seed, "float32"), 20_000, ((), (7,), (2, 9))[seed % 3])
    found = compare_with_unfused(tensors, "cpu")
    for threads in (1, 5):
        again = fused(tensors, threads=threads, num_segments=len(found["out"]))
        assert all(value.tobytes() == found[name].tobytes() for name, value in again.items())


def test_a_million_edges_to_one_segment_do_not_drift():
    zeros, tenth = np.zeros(10**6, int), np.float32([0.1])
    tensors = {"x": tenth, "index": zeros, "weight": np.float32(1), "segment_ids": zeros}
    expected = {"out": [1e5], "grad_x": [1e5], "grad_weight": 1e4}
    assert_results(fused(tensors | {"grad_out": tenth}), expected)


@pytest.mark.parametrize(
    ("op", "name", "values"),
    [
        ("gather", "index", np.array([0, 2, 0])),
        ("gather", "index", np.array([0, 0, -3])),
        ("gather", "index", np.uint64([0, 2**64 - 1, 0])),
        ("segment_reduce", "segment_ids", np.array([0, -1, 0])),
        ("segment_reduce", "segment_ids", np.int8([0, 0, 3])),
    ],
)
def test_a_bad_index_is_refused_as_the_single_op_refuses_it(op, name, values):
    with pytest.raises(Problem) as alone:
        x = EXAMPLE["x" if op == "gather" else "weight"]
        run(op, {"x": x, name: values}, **({} if op == "gather" else {"num_segments": 3}))
    with pytest.raises(Problem) as together:
        fused(EXAMPLE | {name: values}, num_segments=3)
    assert together.value.args == alone.value.args and together.value.field == name


@pytest.mark.parametrize(
    ("x", "taken", "refused"),
    [
        ((5,), [(9,), (1,), ()], [(9, 1), (2,)]),
        ((5, 4), [(9, 1), (9, 4), (1, 1)], [(9,), (4,), (9, 2)]),
        ((5, 4, 6), [(9, 4, 1), (9, 4, 6), (9, 1, 1), (4, 1), ()], [(9, 1, 6), (9, 4), (4, 6)]),
        ((5, 1), [(9, 1)], [(9, 4), (9,)]),
        ((), [], [(), (9,)]),
    ],
)
def test_which_weights_fit(x, taken, refused):
    edges = TensorSpec(INT64, (9,))
    specs = {"x": TensorSpec(FLOAT32, x), "index": edges, "segment_ids": edges}
    for weight in (*taken, *refused):
        assert fits(specs | {"weight": TensorSpec(FLOAT32, weight)}) == (weight in taken), weight


def test_gradients_are_the_same_together_as_alone():
    for seed in range(60):
        tensors = draw_graph(Draw(seed, "float32"), edges=5000 if seed < 3 else None)
        count = len(tensors["grad_out"])
        together = fused(tensors, num_segments=count, together=True)
        for name, alone in fused(tensors, num_segments=count).items():
            assert together[name].tobytes() == alone.tobytes(), f"{name}, seed {seed}"

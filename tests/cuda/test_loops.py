"""Edge loops on the CUDA back end, against the reference, which fuses nothing."""

from unittest.mock import patch

import numpy as np
import pytest

from app.errors import Code, Problem
from app.kernels import Resources, open_backend
from app.kernels.loops import OWN, PRODUCT, REARRANGE, SUM, ZERO, Index, Loop, RowTerm, Sink
from app.kernels.maps import LOAD
from app.memory import Memory
from app.tensors import FLOAT32
from tests.support.compute import assert_close, run
from tests.support.edge_programs import edge_program, with_tangents
from tests.support.gpu import GPU
from tests.support.graphs import graph
from tests.support.layers import layer_inputs, layers


def compare(program, tensors, slack=10, **variables):
    """Errors follow the size of the terms, for which the largest finite result stands."""
    from app.kernels.cuda import loops

    with patch.object(loops, "run", wraps=loops.run) as looped:
        found = run(program, tensors, GPU, **variables)
    assert looped.called
    for name, value in run(program, tensors, "numpy", **variables).items():
        sizes = np.abs(value.astype(np.float64))
        assert_close(found[name], value, name, slack * sizes[np.isfinite(sizes)].max(initial=1))
    return found


@pytest.mark.parametrize("name", layers())
def test_a_layer_with_heavy_and_empty_groups(name, thorough):
    for heads, depth in [(4, 16), (3, 5), (1, 1), (8, 20)] if thorough else [(4, 16)]:
        program, shapes = layers(heads, depth)[name]
        compare(program, layer_inputs(shapes, nodes=40, edges=400, skew=9), nodes=40)


def test_random_programs_to_the_second_derivative(thorough):
    for seed in range(60 if thorough else 1):
        program, tensors = edge_program(seed)
        compare(program, with_tangents(tensors) if seed % 2 == 0 else tensors)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_nan_ties_and_one_giant_group_out_of_order(reduce):
    program = graph(
        "x e s t", "y", sent=("take", "x", "s"), m=("add", "sent", "e"),
        y=("segment_reduce", "m", "t", {"num_segments": 30, "reduce": reduce}),
    )  # fmt: skip
    tensors = layer_inputs({"x": ("nodes", 19), "e": ("edges", 1)}, 30, 7000, skew=30)
    tensors["t"] = np.random.default_rng(0).permutation((tensors["t"] + 3) % 30)
    x, tensors["e"] = tensors["x"].round(out=tensors["x"]), tensors["e"].round()
    x[:, 0], x[::2, 1], x[:2, 2], x[3, 3] = -np.inf, -np.inf, np.nan, np.inf
    found = compare(program, tensors, slack=3)
    for name, value in run(program, tensors, GPU).items():
        assert value.tobytes() == found[name].tobytes(), name


def test_a_sum_over_edges_is_kept_in_float64():
    program = graph("x s t", "y", m=("take", "x", "s"), y=("segment_reduce", "m", "t"))
    tensors = {"x": np.float32([[1e8], [1], [-1e8]]), "s": [0, 1, 2, 1], "t": [0, 0, 0, 0]}
    assert run(program, tensors, GPU)["out"].tolist() == [[2]]
    with pytest.raises(Problem, match=r"index\[2\] is 3") as refusal:
        run(program, tensors | {"s": [0, 1, 3, 1]}, GPU)
    assert refusal.value.code == Code.INDEX_OUT_OF_RANGE


def launch(terms, sinks, inputs, shapes, indices=(), rows=None):
    """A loop written by hand, in float32. Its indices are padded, and its inputs start at [1]."""
    kernel = Loop(tuple(terms), tuple(sinks), (True,) * len(indices))
    backend = open_backend(GPU, Resources(Memory(1 << 30)))
    with backend.session():
        outputs = [backend.empty(shape, FLOAT32) for shape in shapes]
        backend.loop(
            kernel, rows or shapes[0][0], (), [Index(backend.upload(x), n) for x, n in indices],
            [backend.upload(np.append(FLOAT32.type(0), x))[1:] for x in inputs], outputs,
        )  # fmt: skip
        return [backend.fetch(each) for each in outputs]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_padding_totals_and_outer_products_in_several_blocks(monkeypatch):
    from app.kernels.cuda import loops

    monkeypatch.setattr(loops, "_BLOCK_ELEMENTS", 5000)
    monkeypatch.setattr(loops, "_MOST_SUMMING_BLOCKS", 1)
    x, (t, s) = normal(5, 8), np.random.default_rng(0).integers(-5, 6, (2, 2000))
    t[:900] = 5
    terms = [RowTerm(LOAD, "float32", 8, source=n) for n in (0, 1)]
    kinds = {"store": (1,), "sum": (1,), "average": (0,), "outer": (0, 1)}
    sinks = [Sink(kind, own, "float32") for kind, own in kinds.items()]
    found = launch(terms, sinks, [x, x], [(2000, 8), (5, 8), (8,), (8, 8)], [(t, 5), (s, 5)])
    t, s, padded = t + 5 * (t < 0), s + 5 * (s < 0), np.vstack([x, np.zeros(8)])
    sums = [padded[s[t == group]].sum(0) for group in range(5)]
    expected = padded[s], sums, padded[t].mean(0), padded[t].T @ padded[s]
    for kind, own, right in zip(kinds, found, expected, strict=True):
        assert_close(own, right, kind)


@pytest.mark.parametrize(("heads", "depth"), [(1, 64), (3, 22)])
def test_sums_and_products_have_the_same_bits_in_any_team(heads, depth):
    """A wider term in the loop makes the team larger, and the layout of all others differs."""
    width = heads * depth
    terms = [
        RowTerm(LOAD, "float32", width, source=OWN),
        RowTerm(SUM, "float32", heads, (0,), picks=tuple(range(width))),
        RowTerm(PRODUCT, "float32", 6, (1,)),
        RowTerm(REARRANGE, "float32", 4, (1, 2), picks=(heads + 5, ZERO, 0, heads)),
    ]
    wide = RowTerm(REARRANGE, "float32", 200, (0,), picks=(0,) * 200)
    x, matrix, sinks = normal(7, width), normal(heads, 6), [Sink("store", (3,), "float32")]
    (found,), (again,) = (launch(t, sinks, [x, matrix], [(7, 4)]) for t in (terms, [*terms, wide]))
    assert found.tobytes() == again.tobytes()
    sums = x.reshape(7, heads, depth).sum(2, np.float64)
    assert_close(
        found, np.c_[sums @ matrix[:, 5], [0] * 7, sums[:, 0], sums @ matrix[:, 0]], "", 20
    )


def test_a_chain_of_permutations_does_not_multiply_the_code():
    x, rng = normal(3, 12), np.random.default_rng(0)
    terms, expected = [RowTerm(LOAD, "float32", 12, source=OWN)], x
    for n in range(0, 48, 2):
        order = rng.permutation(12)
        terms.append(RowTerm(REARRANGE, "float32", 12, (n,), picks=tuple(order.tolist())))
        terms.append(RowTerm("subtract", "float32", 12, (n, n + 1)))
        expected = expected - expected[:, order]
    (found,) = launch(terms, [Sink("store", (48,), "float32")], [x], [x.shape])
    np.testing.assert_array_equal(found, expected)

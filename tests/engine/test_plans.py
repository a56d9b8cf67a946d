"""What a plan leaves out, fuses and frees, and what it knows of shapes."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, execute, execution, plan
from app.errors import Code, Problem
from app.kernels import Resources, open_backend
from app.kernels.cpu import CpuBackend
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.compute import run
from tests.support.graphs import attention, attention_inputs, graph


def planned(program, tensors, outputs=None):
    specs = {name: TensorSpec.of(np.asarray(array)) for name, array in tensors.items()}
    return plan(Call(program, {}, outputs), specs)


@contextmanager
def spying(method):
    """A prepared launch would pass by the method."""
    spy = patch.object(CpuBackend, method, autospec=True, side_effect=getattr(CpuBackend, method))
    with patch.object(execution, "_MOST_AT_ONCE", -1), spy as calls:
        yield calls


def run_within(limit, program, tensors):
    memory = Memory(limit)
    backend = open_backend("cpu", Resources(memory, 2))
    return execute(
        planned(program, tensors), tensors, backend, lambda _, s: memory.empty(s.shape, s.dtype)
    )


def test_only_what_outputs_needs_is_computed_or_must_be_sent():
    program = graph("x bad", {"a": "e", "b": "g"}, e=("exp", "x"), g=("gather", "x", "bad"))
    assert list(run(program, {"x": [1.0]}, outputs=("a",))) == ["a"]
    assert list(run(program, {"x": [1.0], "bad": [9]}, outputs=("a",))) == ["a"]
    with pytest.raises(Problem, match="bad is missing"):
        planned(program, {"x": [1.0]})


def test_forward_runs_once():
    program = graph("x w", "loss", z=("tensordot", "x", "w", {"axes": 1}),
                    p=("softmax", "z"), q=("multiply", "p", "p"), loss=("sum", "q"))  # fmt: skip
    tensors = {"x": np.ones((3, 4)), "w": np.ones((4, 2)), "grad_out": 1}
    with spying("matmul") as matmul, spying("softmax") as soft:
        run(program, tensors, outputs=("out", "grad_w"))
    assert matmul.call_count == 2
    assert [call.args[1].saved for call in soft.call_args_list] == [False, True]


@pytest.mark.parametrize("gradient", [{}, {"grad_out": np.array(1)}])
def test_intermediates_are_freed_when_they_are_dead(gradient):
    steps = {f"s{n}": ("add", f"s{n - 1}" if n else "x", 1) for n in range(40)}
    x = np.zeros(100_000, np.float32)
    results = run_within(5 * x.nbytes, graph("x", "s39", **steps), {"x": x} | gradient)
    assert (results["out"] == 40).all() and (results.get("grad_x", 1) == np.float32(1)).all()


@pytest.mark.parametrize("also", [None, {"also": "messages"}])
@pytest.mark.parametrize(("tensor", "step"), [("source", "sent"), ("target", "pooled")])
def test_a_bad_index_names_its_own_step_whether_fused_or_not(tensor, step, also):
    tensors = attention_inputs()
    tensors[tensor][7] = 50
    with pytest.raises(Problem, match=rf"step {step} .*\[7\] is 50") as refusal:
        run(attention(also, nodes=50), tensors)
    assert (refusal.value.code, refusal.value.field) == (Code.INDEX_OUT_OF_RANGE, tensor)


POOLED = {"pooled": ("segment_reduce", "x", "ids")}
OPEN_SIZES = {
    ("relu", "pooled"): (None, 4),
    ("add", "pooled", "y"): (3, 4),
    ("add", "pooled", "pooled"): (None, 4),
    ("concat", "pooled", "y"): (None, 4),
    ("transpose", "pooled"): (4, None),
    ("tensordot", "pooled", "pooled", (("axes_a", (1,)), ("axes_b", (1,)))): (None, None),
    ("tensordot", "pooled", "y", (("axes_a", (0,)), ("axes_b", (0,)))): (4, 4),
    ("reshape", "pooled", (("shape", (-1, 6)),)): (None, 6),
    ("reshape", "pooled", (("shape", (2, 6)),)): (2, 6),
    ("sum", "pooled"): (),
}


@pytest.mark.parametrize("step", OPEN_SIZES)
def test_a_size_that_the_data_decides_is_followed_through(step):
    last = [dict(part) if isinstance(part, tuple) else part for part in step]
    program = graph("x ids y", "last", **POOLED, last=last)
    tensors = {"x": np.ones((5, 4)), "ids": [0, 2, 2, 1, 0], "y": np.ones((3, 4))}
    sizes = planned(program, tensors).results["out"].sizes
    assert sizes == OPEN_SIZES[step]
    shape = run(program, tensors | {"grad_out": 1})["out"].shape
    assert all(size in (None, found) for size, found in zip(sizes, shape, strict=True))


def test_shapes_are_checked_as_early_as_they_can_be():
    program = graph("x ids y", "last", **POOLED, last=("add", "pooled", "y"))
    tensors = {"x": np.ones((2, 4)), "ids": [0, 1], "y": np.ones((3, 4))}
    with pytest.raises(Problem, match="step last"):
        planned(program, tensors | {"y": np.ones((3, 5))})
    planned(program, tensors)
    with pytest.raises(Problem, match=r"step last .*\(2, 4\)"):
        run(program, tensors)


def counting_compiles():
    return patch.object(execution, "build", side_effect=execution.build)


def test_variables_that_change_no_shape_share_one_plan():
    program = graph(
        "x", "less", kept=("dropout", "x", {"p": "$p"}), scaled=("multiply", "kept", "$scale"),
        less=("add", "scaled", "x", {"alpha": "$alpha"}),
    )  # fmt: skip
    with counting_compiles() as compiles:
        for scale, p, alpha, expected in ((2.5, 0, 1, 3.5), (-1.0, 0, 0.5, -0.5), (3.0, 1, 2, 2)):
            found = run(program, {"x": np.ones(4, np.float32)}, p=p, scale=scale, alpha=alpha)
            assert (found["out"] == expected).all()
    assert compiles.call_count == 1


@pytest.mark.parametrize("nodes", [None, "$nodes"])
def test_a_new_number_of_nodes_and_edges_costs_no_new_plan(nodes):
    program = attention({"twice": "pooled"}, nodes)
    with counting_compiles() as compiles:
        for count in range(50, 60):
            tensors = attention_inputs(nodes=count, edges=7 * count)
            found = run(program, tensors, **({"nodes": count} if nodes else {}))
            assert found["out"].shape == found["grad_h"].shape == (count, 3, 5)
    assert compiles.call_count == 1


def test_a_size_from_the_data_that_changes_what_broadcasts_gets_its_own_plan():
    program = graph("x ids y", "last", **POOLED, last=("add", "pooled", "y"))
    tensors = {"x": np.ones((5, 4)), "y": np.zeros((3, 4)), "grad_out": 1}
    for ids, out, grad in [([0, 1, 2, 2, 2], [1, 1, 3], 1), ([0] * 5, [5, 5, 5], 3)] * 2:
        found = run(program, tensors | {"ids": ids})
        assert found["out"][:, 0].tolist() == out and (found["grad_x"] == grad).all()


def test_a_chain_is_one_pass_forward_and_one_backward():
    steps = {f"s{n}": ("tanh" if n % 2 else "exp", f"s{n - 1}" if n else "x") for n in range(12)}
    program = graph("x w", "y", **steps, y=("matmul", "s11", "w"))
    tensors = {"x": np.ones((9, 4)), "w": np.ones((4, 2)), "grad_out": np.ones((9, 2))}
    with spying("map") as maps:
        run(program, tensors, outputs=("out", "grad_x"))
    # The gradient reads the chain's input and result, and computes the rest again.
    assert [(len(c.args[4]), len(c.args[5])) for c in maps.call_args_list] == [(1, 1), (2, 1)]


def test_a_chain_with_a_broadcast_weight_and_its_gradients_is_one_pass():
    program = graph("x w", "y", z=("multiply", "x", "w"), y=("tanh", "z"))
    tensors = {"x": np.ones((9, 4)), "w": np.ones(4), "grad_out": np.ones((9, 4))}
    with spying("map") as maps:
        run(program, tensors)
    assert maps.call_count == 1


def test_adam_is_one_kernel_for_a_weight():
    program = graph(
        "w g m v", {"w1": "w1", "m1": "m1", "v1": "v1"},
        m0=("multiply", "m", 0.9), m1=("add", "m0", "g", {"alpha": 0.1}),
        v0=("multiply", "v", 0.999), g2=("pow", "g", 2), v1=("add", "v0", "g2", {"alpha": 0.001}),
        root=("sqrt", "v1"), safe=("add", "root", 1e-8), ratio=("divide", "m1", "safe"),
        step=("multiply", "ratio", "$lr"), w1=("add", "w", "step", {"alpha": -1}),
    )  # fmt: skip
    with spying("map") as maps:
        found = run(program, {name: np.ones((3, 5), np.float32) for name in "wgmv"}, lr=0.25)
    assert maps.call_count == 1 and np.allclose(found["w1"], 0.75)


def test_sizes_from_the_data_that_differ_only_by_a_stop_gradient():
    program = graph(
        "x ids other", {"a": "a", "b": "b", "c": "c"}, same=("stop_gradient", "ids"),
        a=("segment_reduce", "x", "ids"), b=("segment_reduce", "x", "same"),
        c=("segment_reduce", "x", "other"),
    )  # fmt: skip
    with counting_compiles() as compiles:
        for last, other in ((2, 5), (3, 7), (4, 4)):
            found = run(program, {"x": [1.0, 2.0], "ids": [0, last], "other": [0, other]})
            assert [len(each) - 1 for each in found.values()] == [last, last, other]
    assert compiles.call_count == 1

"""What a plan leaves out, fuses and frees, and what it knows of shapes."""

from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, Late, Number, Slot, execute, plan
from app.errors import Code, Problem
from app.kernels import DEVICES, Resources, open_backend
from app.kernels.cpu import CpuBackend
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.compute import assert_close, run
from tests.support.graphs import attention, attention_inputs, graph


def planned(program, tensors, outputs=None):
    specs = {name: TensorSpec.of(np.asarray(array)) for name, array in tensors.items()}
    return plan(Call(program, {}, outputs), specs)


def ops_of(program, tensors, outputs=None):
    return [each.op.name for each in planned(program, tensors, outputs).instructions]


def run_within(limit, program, tensors):
    memory = Memory(limit)
    backend = open_backend("cpu", Resources(memory, 2))
    return execute(
        planned(program, tensors), tensors, backend, lambda _, s: memory.empty(s.shape, s.dtype)
    )


def test_only_what_outputs_needs_is_computed_or_must_be_sent():
    program = graph("x bad", {"a": "e", "b": "g"}, e=("exp", "x"), g=("gather", "x", "bad"))
    assert ops_of(program, {"x": [1.0]}, ("a",)) == ["exp"]
    assert list(run(program, {"x": [1.0], "bad": [9]}, outputs=("a",))) == ["a"]
    with pytest.raises(Problem, match="bad is missing"):
        planned(program, {"x": [1.0]})


def test_forward_runs_once():
    program = graph("x w", "loss", z=("tensordot", "x", "w", {"axes": 1}),
                    p=("softmax", "z"), q=("multiply", "p", "p"), loss=("sum", "q"))  # fmt: skip
    tensors = {"x": np.ones((3, 4)), "w": np.ones((4, 2)), "grad_out": 1}
    with (
        patch.object(CpuBackend, "matmul", autospec=True, side_effect=CpuBackend.matmul) as matmul,
        patch.object(CpuBackend, "softmax", autospec=True, side_effect=CpuBackend.softmax) as soft,
    ):
        run(program, tensors, outputs=("out", "grad_w"))
    assert matmul.call_count == 2
    assert [call.args[1].saved for call in soft.call_args_list] == [False, True]


@pytest.mark.parametrize("gradient", [{}, {"grad_out": np.array(1)}])
def test_intermediates_are_freed_when_they_are_dead(gradient):
    steps = {f"s{n}": ("add", f"s{n - 1}" if n else "x", 1) for n in range(40)}
    x = np.zeros(100_000, np.float32)
    results = run_within(5 * x.nbytes, graph("x", "s39", **steps), {"x": x} | gradient)
    assert (results["out"] == 40).all() and (results.get("grad_x", 1) == np.float32(1)).all()


def test_the_fused_layer_never_makes_the_tensor_of_edges_by_features():
    tensors = attention_inputs(nodes=100, edges=20_000, heads=2, depth=64, dtype="float32")
    third = 20_000 * 2 * 64 * 4 // 3
    assert run_within(third, attention(), tensors)["grad_h"].any()
    with pytest.raises(Problem) as refusal:
        run_within(third, attention({"also": "messages"}), tensors)
    assert refusal.value.code == Code.RESULT_TOO_LARGE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("nodes", [None, 50])
def test_fused_is_as_unfused(nodes, dtype, device):
    tensors, unfused = attention_inputs(dtype=dtype), attention({"also": "messages"}, nodes)
    assert "pooled_messages" in ops_of(attention(nodes=nodes), tensors)
    assert "pooled_messages" not in ops_of(unfused, tensors)
    expected = run(unfused, tensors, device)
    for name, value in run(attention(nodes=nodes), tensors, device).items():
        assert_close(value, expected[name], name, scale=np.abs(expected[name]).max())


SENT = {"sent": ("gather", "h", "source")}
PATTERNS = {
    "the weight second": (True, SENT | {"m": ("multiply", "sent", "scores")}),
    "by take": (
        True,
        {"sent": ("take", "h", "source", {"axis": -3}), "m": ("multiply", "scores", "sent")},
    ),
    "a number": (True, SENT | {"m": ("multiply", 0.5, "sent")}),
    "no weight": (True, {"m": ("gather", "h", "source")}),
    "the gathered rows give the weight too": (
        True,
        SENT | {"t": ("tanh", "sent"), "m": ("multiply", "t", "sent")},
    ),
    "after a layer whose size the data decides": (
        True,
        {
            "first": ("segment_reduce", "scores", "target"),
            "sent": ("gather", "first", "source"),
            "m": ("multiply", "scores", "sent"),
        },
    ),
    "padding": (
        False,
        {
            "sent": ("gather", "h", "source", {"ignore_index": 3}),
            "m": ("multiply", "scores", "sent"),
        },
    ),
    "a sum in place of the product": (False, SENT | {"m": ("add", "scores", "sent")}),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_pattern_is_found_in_any_program(name):
    fusible, steps = PATTERNS[name]
    steps = steps | {"pooled": ("segment_reduce", "m", "target"), "end": ("tanh", "pooled")}
    fused, unfused = (
        graph("scores h source target", outputs, **steps)
        for outputs in ("end", {"out": "end", "also": "m"})
    )
    tensors = attention_inputs() | {"grad_out": 1}
    assert ("pooled_messages" in ops_of(fused, tensors)) == fusible
    expected = run(unfused, tensors)
    for result, value in run(fused, tensors).items():
        assert_close(value, expected[result], result, scale=100)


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


def test_variables_that_change_no_shape_share_one_plan():
    program = graph("x", "less", kept=("dropout", "x"), less=("multiply", "kept", 0.0))
    nodes = (program.nodes[0], program.nodes[1]._replace(
        inputs=(("a", Slot("kept", "out")), ("b", Number("0.0", "scale")))
    ))  # fmt: skip
    x, plans = np.ones(4, np.float32), []
    for scale, p, expected in ((2.5, 0, 2.5), (-1.0, 0, -1), (3.0, 1, 0)):
        late = Late({"scale": Number(repr(scale))}, {"kept": {"p": p}})
        plans.append(
            plan(Call(program._replace(nodes=nodes), {}, late=late), {"x": TensorSpec.of(x)})
        )
        backend = open_backend("cpu", Resources(Memory(1 << 20)))
        results = execute(plans[-1], {"x": x}, backend, lambda _, s: np.empty(s.shape, s.dtype))
        assert (results["out"] == expected).all()
    assert plans[0].instructions is plans[2].instructions

"""Where derivatives go wrong: untaken branches, and slopes that overflow."""

import itertools

import numpy as np
import pytest

from app.kernels import DEVICES
from app.ops import OPS
from tests.samples import SAMPLERS
from tests.support.compute import check_case, run
from tests.support.derivatives import has_derivatives
from tests.support.graphs import graph
from tests.support.program_cases import PROGRAM_CASES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROGRAM_CASES)
def test_known_answer(name, device):
    check_case(PROGRAM_CASES[name], device)


_ROOT = {"r": ("sqrt", "x"), "log": ("log", "x"), "p": ("multiply", "r", "log")}
_TAKEN = np.array([[True, False, True], [False, False, True]])
# Each has steps from `p` to the branch `b`, the condition, and the elements of `x` that count.
BRANCHES = {
    "a shared weight": ({"b": ("divide", "p", "w")}, _TAKEN, _TAKEN),
    "a condition that broadcasts": ({"b": ("pow", "w", "p")}, _TAKEN[0], _TAKEN[0]),
    "a branch that broadcasts": (
        {"b": ("multiply", "p", "w")},
        np.stack([_TAKEN, _TAKEN & [True, True, False]]),
        _TAKEN,
    ),
    "a reshape": ({"b": ("reshape", "p", {"shape": [3, 2]})}, _TAKEN.reshape(3, 2), _TAKEN),
    "a new axis": (
        {"q": ("reshape", "p", {"shape": [2, 3, 1]}), "b": ("multiply", "q", "w")},
        _TAKEN[..., None] & [True, False, True],
        _TAKEN,
    ),
    "a transpose": ({"b": ("transpose", "p")}, _TAKEN.T, _TAKEN),
    "a concat": ({"b": ("concat", "p", "r")}, np.concatenate([_TAKEN, _TAKEN]), _TAKEN),
    "a mean": ({"b": ("mean", "p", {"axes": [0]})}, _TAKEN[0], _TAKEN[0]),
    "a cast": ({"q": ("cast", "p", {"dtype": "float64"}), "s": ("exp", "q"),
                "b": ("cast", "s", {"dtype": "$dtype"})}, _TAKEN, _TAKEN),
    "another where": ({"b": ("where", "inner", "p", "w")}, _TAKEN[0], _TAKEN[0] & _TAKEN[1]),
    "both branches of another": ({"b": ("where", "inner", "p", "log")}, _TAKEN, _TAKEN),
    "a gradient": ({"b": ("grad", "p", "x")}, _TAKEN, _TAKEN),
}  # fmt: skip


@pytest.mark.parametrize(
    ("device", "dtype"), [("numpy", "float64"), ("numpy", "float16"), ("cpu", "float32")]
)
@pytest.mark.parametrize("name", BRANCHES)
def test_what_a_where_does_not_take_has_no_effect_at_any_order(name, device, dtype):
    steps, condition, counts = BRANCHES[name]
    program = graph(
        "x w m inner", {"out": "y", "first": "first", "by_step": "by_step"}, **_ROOT, **steps,
        chosen=("where", "m", "b", 1), y=("multiply", "chosen", "chosen"),
        first=("grad", "y", "x"), by_step=("grad", "y", "r"),
    )  # fmt: skip
    given = {"w": np.array([1.5, 2, 1], dtype), "m": condition, "inner": _TAKEN[1]}
    given |= {"grad_out": 1, "grad_first": 1, "tangent_x": 1, "tangent_w": 1}
    tame, wild = (
        run(program, given | {"x": np.where(counts, 1.25, rest).astype(dtype)}, device, dtype=dtype)
        for rest in (np.full((2, 3), 2), [[-1, 0, np.nan], [np.inf, -4, 0]])
    )
    for result, expected in tame.items():
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(wild[result], expected, result)


ELEMENTWISE = [name for name, op in OPS.items() if op.elementwise and has_derivatives(name)]


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_no_op_passes_anything_back_from_an_untaken_position(op):
    sample = SAMPLERS[op].sample(0)
    if "grad_out" not in sample.tensors:
        return
    names = [each.name for each in OPS[op].inputs if each.name in sample.tensors]
    floats = [name for name in names if sample.tensors[name].dtype == float]
    program = graph(
        " ".join([*names, "m"]), "y", made=(op, *names, sample.params), y=("where", "m", "made", 0)
    )
    given = dict.fromkeys([*names, "grad_out", *(f"tangent_{name}" for name in floats)], 1)
    given |= dict.fromkeys(floats, np.array([np.nan, np.inf, -np.inf, 0])) | {"m": False}
    for name, found in run(program, given, "numpy").items():
        assert not found.any(), name


_SIZES = [1e-44, 1e-30, 1e-20, 0.5, 1, 2, 3, 100, 1e10, 1e20, 3e38, np.inf]
_EXTREMES = np.float32([0, *_SIZES, *np.negative(_SIZES)])


@pytest.mark.parametrize("op", [op for op in ELEMENTWISE if op != "where"])
def test_a_finite_derivative_is_not_nan(op):
    """float64 has room for all that float32 can form, and a huge number stands for infinity."""
    names = [each.name for each in OPS[op].inputs]
    points = dict(zip(names, np.meshgrid(*[_EXTREMES] * len(names)), strict=True))
    out = run(op, points, "numpy")["out"]
    if out.dtype == bool:
        return
    wide = {name: np.clip(each.astype(float), -1e45, 1e45) for name, each in points.items()}
    # Where an operand and the result are both infinite, a limit may depend on the way there.
    defined = np.isfinite(out) | (np.isinf(out) & np.isfinite(list(points.values())).all(0))
    if op == "pow":
        # The two terms of its mixed derivative overflow with opposite signs at a subnormal base.
        defined &= abs(points["a"]) != np.float32(_SIZES[0])
    for moved, (seed, tangent) in itertools.product(names, [(1, 1), (0, 1), (1, 0)]):
        given = {"grad_out": seed, f"tangent_{moved}": tangent}
        expected = run(op, wide | given, "numpy")
        for name, found in run(op, points | given, "numpy").items():
            wrong = np.isnan(found) & defined & (abs(expected[name]) < 3e38)
            assert not wrong.any(), (name, given, [each[wrong][:3] for each in points.values()])

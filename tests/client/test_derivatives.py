"""Forward mode, second derivatives and the corners of traced arithmetic, through the client."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

import gradwire
from gradwire import ops

f16, f32, f64 = np.float16, np.float32, np.float64
MASK = np.array([False, False, True])


def bf16(values):
    return np.array(values, bfloat16)


CASES = {
    "a power is rounded once": (lambda x: x**100, {"x": bf16([1.046875])}, {"out": [97.5]}),
    "a whole power is exact": (lambda x: 2**x, {"x": f16([3, 10, 15])}, {"out": [8, 1024, 32768]}),
    "a power's gradient does not overflow midway": (
        lambda x: x**-6,
        {"x": f32([2**-11])},
        {"out": [2.0**66], "grad_x": [-6 * 2.0**77]},
    ),
    "a computed number is not rounded to half first": (
        lambda x: ops.add(131072, 0) * x / ops.add(131072, 0),
        {"x": f16([0.001953125, 0])},
        {"out": [0.001953125, 0]},
    ),
    "the branch not taken": (
        lambda m, x: ops.where(m, ops.sqrt(x), x),
        {"m": MASK, "x": f32([-9, 0, 16])},
        {"out": [-9, 0, 4], "grad_x": [1, 1, 0.125]},
    ),
    "the branch not taken, with a shared weight": (
        lambda m, w, x: ops.where(m, w * ops.log(x), 0.0),
        {"m": MASK, "w": f64([2]), "x": f64([-1, 0, 4])},
        {"grad_w": [1.3862943611198906], "grad_x": [0, 0, 0.5]},
    ),
    "a half gradient from many uses": (
        lambda x: sum([x * 1 for _ in range(41)], x * 256) + sum([x * 1 for _ in range(7)], x * 0),
        {"x": bf16([1])},
        {"grad_x": [304]},
    ),
    "a mask as an index": (
        lambda x: x[x > 1],
        {"x": f32([1, 2, 3])},
        {"out": [2, 3], "grad_x": [0, 1, 1]},
    ),
    "a gradient penalty": (
        lambda x: (x * x).sum() + (ops.grad((x * x).sum(), x) ** 2).sum(),
        {"x": f64([1, 2])},
        {"out": 25, "grad_x": [10, 20]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_traced_corners(client, case):
    function, tensors, expected = CASES[case]
    program = client.trace(function)
    for device in ("numpy", "cpu"):
        results = client.call(program, tensors | {"grad_out": 1}, device=device)
        for name, values in expected.items():
            assert results[name].dtype == tensors["x"].dtype
            assert_allclose(results[name].astype(f64), values, rtol=1e-6, err_msg=device)


def test_forward_mode_of_an_op(client):
    results, tangents = client.jvp("pow", {"a": [1, 2], "b": 3, "grad_out": 1}, {"a": [1, -1]})
    assert list(results) == list(tangents) == ["out", "grad_a", "grad_b"]
    assert_allclose((tangents["out"], tangents["grad_a"]), ([3, -12], [6, -12]))
    assert client.jvp("exp", {"x": 0}, {"x": 2}, outputs="out") == ({"out": 1}, {"out": 2})


def test_forward_mode_of_a_program_has_the_form_of_its_results(client):
    f = client.trace(lambda w, x: (w["a"] * x**2, x.astype(int)), groups={"w": "ab"})
    w, x = {"a": f64([2, 3]), "b": f64([0, 0])}, f64([1, 2])
    _, (tangent, none) = f.jvp(w, x, tangents={"w": {"a": 1}, "x": f64([1, 0])})
    assert tangent.tolist() == [5, 4] and none is None
    assert f.jvp(w, x, tangents={"x": 1}, outputs="out.0")[1][0].tolist() == [4, 12]
    (value, _), products = f.hvp(w, x, tangents={"x": f64([1, -1])}, grad_out=(1, None))
    assert value.tolist() == [2, 12] and products["x"].tolist() == [4, -6]
    with pytest.raises(TypeError, match="'y'"):
        f.jvp(w, x, tangents={"y": 1})
    with pytest.raises(gradwire.TraceError, match=r"ops\.grad"):
        client.trace(lambda x: f.jvp(w, x, tangents={"x": 1}))


def test_an_input_named_like_a_tangent_keeps_its_meaning(client):
    f = client.trace(lambda x, tangent_x: x - tangent_x)
    assert client.call(f, {"x": 3.0, "tangent_x": 1.0}) == {"out": 2}
    with pytest.raises(TypeError, match="tangent_x"):
        f.jvp(3.0, 1.0, tangents={"x": 1})


def test_a_program_with_a_grad_step_has_metadata(server, client):
    name = client.trace(lambda x: ops.grad(x * x, x)).name
    described = server.client.get(f"/v2/models/{name}").json()
    assert [each["name"] for each in described["outputs"]] == ["out", "grad_x"]

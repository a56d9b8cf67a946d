"""Steps as outputs, debug=nan, debug=profile, and the lines that errors name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import ops

X = np.float32([0, 1, 4])
DEVICES = pytest.mark.parametrize("device", ["numpy", "cpu"])


def chain(x):
    shifted = x - 1
    root = ops.sqrt(shifted)
    return ops.tanh(root * 0).sum()


ROOT_LINE = f"{__file__}:{chain.__code__.co_firstlineno + 2}"


def refusal(call, *args, **kwargs):
    with pytest.raises(gradwire.InvalidRequest) as caught:
        call(*args, **kwargs)
    return caught.value


def test_outputs_and_keep_name_any_step(client):
    f = client.trace(chain)
    assert_allclose(f(X + 1, outputs="sqrt_1")["sqrt_1"], [0, 1, 2])
    results = f(X + 1, keep={"sqrt_1": "root"})
    assert results["out"] == 0 and results["sqrt_1"].numpy().tolist() == [0, 1, 2]
    results = client.call(f, {"x": X + 2, "grad_out": 1}, outputs=["grad_x", "tanh_1.out"])
    assert list(results) == ["grad_x", "tanh_1.out"]
    assert "any step" in refusal(f, X, outputs="sqrt_2").detail


def test_an_output_hides_a_step_of_its_name(client):
    f = client.trace(lambda x: {"exp_1": ops.exp(x) * 0})
    assert not f(X, outputs="exp_1")["exp_1"].any()


@DEVICES
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_first_step_to_make_a_nan_is_named(client, device, dtype):
    f, x, options = client.trace(chain), X.astype(dtype), {"debug": "nan", "device": device}
    error = refusal(f, x, keep="never", **options)
    assert (error.status, error.code, error.field) == (422, "not_finite", "sqrt_1")
    assert "its result" in error.detail and ROOT_LINE in error.detail
    assert not client.tensors(prefix="never")

    # At 0 the slope of the root is infinite, and 0 comes back to it.
    assert f(x + 1, **options) == 0
    error = refusal(f.value_and_grad, x + 1, wrt="x", **options)
    assert error.field == "sqrt_1" and "backward" in error.detail
    error = refusal(f.jvp, x + 1, tangents={"x": 0}, **options)
    assert error.field == "sqrt_1" and "tangent" in error.detail
    assert (
        refusal(client.trace(lambda x: ops.grad(chain(x), x)), x + 1, **options).field == "sqrt_1"
    )

    assert not f.hvp(x + 2, tangents={"x": 1}, **options)[1]["x"].any()
    assert refusal(f, x * np.nan, **options).detail.endswith("came with the call, in x")


@DEVICES
def test_a_nan_that_stays_inside_a_step_is_no_fault(client, device):
    f = client.trace(lambda m, x: ops.where(m, ops.log(x * 2), 0) + ops.elu(1000 * x))
    _, grad = f.value_and_grad(X > 0, X, wrt="x", debug="nan", device=device)
    assert_allclose(grad, [1000, 1001, 1000.25])


def test_debugging_one_op(client):
    assert refusal(client.log, X - 1, debug="nan").detail.startswith("log: its result")
    assert client.relu([1, -2], debug="nan").tolist() == [1, 0]
    assert client.exp(np.zeros((0, 2)), debug="nan").shape == (0, 2)
    assert list(client.call("exp", {"x": X}, debug="profile", dry_run=True)) == ["out"]
    assert "'nan' or 'profile'" in refusal(client.exp, X, debug="all").detail


@DEVICES
def test_a_profile_has_each_kernel_with_its_steps(client, device, capsys):
    f, x = client.trace(lambda x: ops.tanh(ops.exp(x) * 2) @ x), np.ones((8, 8), np.float32)
    results = client.call(f, {"x": x}, debug="profile", device=device)
    assert list(results) == ["out"]
    assert_allclose(results["out"], f(x), rtol=1e-6)
    fused, product = (each for each in results.profile if each.bytes)
    assert fused.steps == ["exp_1", "multiply_1", "tanh_1"] and fused.bytes == 2 * x.nbytes
    assert product.steps == ["matmul_1"] and product.bytes == 3 * x.nbytes and product.seconds > 0
    table = capsys.readouterr().out.splitlines()
    assert "steps" in table[0] and table[1].endswith("512  exp_1, multiply_1, tanh_1")


def test_an_edge_loop_is_profiled_and_checked(client):
    @client.trace
    def layer(h, w, source, target):
        messages = ops.log(w)[:, None] * h[source]
        return ops.segment_reduce(messages, target, num_segments=h.shape[0])

    edges = {"source": np.arange(40) % 7, "target": np.arange(40) % 9}
    tensors = {"h": np.ones((9, 16)), "w": np.ones(40), **edges}
    profile = client.call(layer, tensors, debug="profile", device="cpu").profile
    assert any({"getitem_2", "multiply_1", "segment_reduce_1"} <= {*k.steps} for k in profile)
    assert refusal(layer, **tensors | {"w": -tensors["w"]}, debug="nan").field == "log_1"


def test_a_profile_goes_with_batches_kept_results_and_json(server, client, capsys):
    items = client.batch("exp", [{"x": X}, {"x": X[:1]}], debug="profile")
    assert [item.profile[0].bytes for item in items] == [24, 8]
    assert client.exp(X, keep="e", debug="profile").shape == (3,)
    assert capsys.readouterr().out.count("total") == 3
    reply = server.client.post("/v1/ops/exp?debug=profile", json={"x": [0]}).json()
    assert (reply["out"], reply["profile:steps"], reply["profile:bytes"]) == ([1], ["exp"], [16])


def test_what_a_program_calls_debug_keeps_its_meaning(client):
    assert client.trace(lambda x, *, debug: x * debug)(2.0, debug=3) == 6
    f = client.trace(lambda debug: {"debug": ops.log(debug)})
    assert f(debug=1.0) == {"debug": 0}
    assert refusal(client.call, f, {"debug": -1.0}, debug="nan").code == "not_finite"


def test_errors_name_the_python_line(client):
    def pick(x, i, *, p):
        return ops.dropout(x[i], p=p)

    line, f = f"{__file__}:{pick.__code__.co_firstlineno + 1}", client.trace(pick)
    for error in (
        refusal(f, X, [7], p=0),
        refusal(f, X, [0.5], p=0),
        refusal(f, X, [0], p=2),
        refusal(client.trace, lambda x, i: pick(x, i, p=2)),
    ):
        assert error.detail.endswith(f"(at {line})")

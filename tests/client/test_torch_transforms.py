"""Higher derivatives, torch.func and autocast through gradwire.torch.function."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.testing import assert_close

import gradwire
from gradwire import _leftovers, ops
from gradwire._op_table import OPS
from tests.client.test_torch import leaf

# Forward mode loads PyTorch's own decompositions, with torch.jit.script.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")


def check_to_second_order(f, *inputs):
    assert gradcheck(f, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(f, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_an_op_with_lists_numbers_and_parameters(client, kept):
    scatter = gradwire.torch.function(client, "scatter", reduce="prod")
    check_to_second_order(lambda x, src: scatter(x, [0, 0, 1], src), leaf(2, 2), leaf(3, 2))
    tensordot = gradwire.torch.function(client, "tensordot", axes=([1, 0], [0, 1]))
    check_to_second_order(tensordot, leaf(2, 3), leaf(3, 2))
    dropout, add = (gradwire.torch.function(client, op) for op in ("dropout", "add"))
    check_to_second_order(lambda x: add(dropout(x * x, seed=3), 0.5) ** 2, leaf(8))
    assert not kept()


def test_every_op_has_the_second_derivative_that_it_has_alone(client):
    """Reverse over reverse runs a program made of the op, and forward over reverse the op."""
    checked = 0
    for op in client.ops():
        example, order = op["example"], {each["name"]: each["dtypes"] for each in op["inputs"]}
        given = {n: v for n, v in example["body"].items() if not n.startswith("grad_out")}
        floats = [n for n in given if n not in OPS[op["name"]].indices and "float64" in order[n]]
        if not (op["differentiable"] and floats):
            continue
        remote = gradwire.torch.function(client, op["name"], device="numpy", **example["params"])
        values = torch.from_numpy(np.array(given[floats[0]], np.float64))

        def f(x, remote=remote, given=given, name=floats[0]):
            if name == "x.0":
                return remote([x, *list(given.values())[1:]])
            return remote(**given | {name: x})

        if f(values).is_floating_point():
            gradient = func.grad(lambda x, f=f: f(x).square().sum())
            direction = leaf(*values.shape).detach()
            (reverse,) = func.vjp(gradient, values)[1](direction)
            forward = func.jvp(gradient, (values,), (direction,))[1]
            assert_close(reverse, forward, equal_nan=True, msg=op["name"])
            checked += 1
    assert checked > 40


def test_optional_inputs_and_lists_of_inputs(client):
    norm, concat = (gradwire.torch.function(client, op) for op in ("layer_norm", "concat"))
    x, w = leaf(2, 3), leaf(3)
    assert_close(norm(x, w), torch.nn.functional.layer_norm(x, (3,), w))
    assert_close(concat([x, x, x], axis=1), torch.cat([x, x, x], 1))
    assert concat([1.0], b=w).shape == (4,)
    check_to_second_order(lambda x, w: norm(concat([x, w[None], x]), bias=w), x, w)


def test_a_program_with_many_results(client):
    def layer(x, w, *, seed):
        y = ops.dropout(ops.tanh(x @ w["a"]), seed=seed)
        return {"x": y, "total": y.sum() * w["b"], "whole": x.astype("int32")}

    f = gradwire.torch.function(client, client.trace(layer, groups={"w": "ab"}), seed=1)
    check_to_second_order(
        lambda x, a, b: tuple(f(x, {"a": a, "b": b}).values()), leaf(2, 3), leaf(3, 3), leaf()
    )


def test_a_program_keeps_its_own_tangent_names(client):
    f = gradwire.torch.function(client, client.trace(lambda x, tangent_x: x * x * tangent_x))
    check_to_second_order(f, leaf(2), leaf(1))


def test_a_sparse_tensor_with_duplicates(client):
    f, indices = gradwire.torch.function(client, "sparse_softmax"), [[1, 0, 0, 0], [2, 0, 1, 1]]
    check_to_second_order(lambda values: f(indices, values, (2, 3)), leaf(4))


def penalised(energy, x):
    e = energy(x)
    (force,) = torch.autograd.grad(e, x, create_graph=True)
    return torch.autograd.grad(e + force.square().sum(), x)


def forward_over_reverse(energy, x):
    e = energy(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(e, x, forward_ad.make_dual(e.detach(), 2 * e.detach()))
        return forward_ad.unpack_dual(gradient).tangent


def mapped(f):
    return lambda x: func.vmap(f, 1)(torch.stack([x, 2 * x], 1)).sum()


@pytest.mark.parametrize(
    "derivative",
    [
        penalised,
        forward_over_reverse,
        functional.hessian,
        lambda f, x: functional.jvp(f, x, x),
        lambda f, x: functional.hvp(f, x, x),
        lambda f, x: func.grad(f)(x),
        lambda f, x: func.jvp(f, (x,), (x,)),
        lambda f, x: func.hessian(f)(x),
        lambda f, x: func.jacfwd(func.jacfwd(f))(x),
        lambda f, x: func.jacrev(func.jacfwd(func.grad(f)))(x),
        lambda f, x: func.jacfwd(func.jacfwd(func.jacfwd(f)))(x),
        lambda f, x: func.hessian(mapped(f))(x),
        lambda f, x: func.vmap(func.grad(f))(torch.stack([x, -x])),
        lambda f, x: penalised(mapped(f), x),
    ],
)
def test_derivatives_agree_with_pytorch(client, kept, derivative):
    remote = gradwire.torch.function(client, client.trace(lambda x, w: ops.tanh(x * w).sum()))
    w = leaf(3, 1).detach().flatten()
    handle = client.put("w", w)
    ours = derivative(lambda x: remote(x, handle) * x[0], leaf(3))
    assert_close(ours, derivative(lambda x: (x * w).tanh().sum() * x[0], leaf(3)))
    del ours
    assert not kept()


def test_a_vmap_is_one_request_that_sends_what_is_shared_once(client, uploads):
    f, x, w = gradwire.torch.function(client, "matmul"), leaf(2, 3, 1, 99), leaf(99, 99)
    out = func.vmap(func.vmap(f, (0, None)), (0, None))(x, w)
    assert len(uploads) == 1 and uploads[0] < 1.2 * w.nbytes
    assert_close(*(torch.autograd.grad(y.square().sum(), (x, w)) for y in (out, x @ w)))
    assert len(uploads) == 2
    assert func.vmap(f, (0, None))(x[0, :0], w).shape == (0, 1, 99)


def test_a_vmap_sees_the_values_that_a_resident_and_an_array_had(client):
    f, w, x = gradwire.torch.function(client, "multiply"), client.put("w", np.ones(3)), leaf(2, 3)
    array = np.ones(3)
    out = func.vmap(lambda x: f(f(x, w), array))(x)
    array[:] = 0
    client.put("w", np.zeros(3))
    assert_close(torch.autograd.grad(out.sum(), x)[0], torch.ones_like(x))


def test_a_vmap_whose_items_differ_in_shape(client):
    f = gradwire.torch.function(client, "segment_reduce")
    with pytest.raises(gradwire.TraceError, match="num_segments"):
        func.vmap(f)(leaf(2, 2), torch.tensor([[0, 0], [0, 1]]))


def test_higher_derivatives_follow_a_program_that_is_replaced(client):
    f, x = gradwire.torch.function(client, client.trace(lambda x: x * x, "f")), leaf()
    assert functional.hessian(f, x) == 2
    client.trace(lambda x: x * x * x, "f")
    assert_close(functional.hessian(f, x), 6 * x)


def test_the_programs_of_derivatives_are_bounded_and_removed(client, monkeypatch):
    def stored():
        return [each["name"] for each in client.programs() if each["name"].startswith("derivative")]

    monkeypatch.setattr(_leftovers, "_MOST_PROGRAMS", 1)
    for op in ("tanh", "exp"):
        functional.hessian(f := gradwire.torch.function(client, op), x := leaf())
    (name,) = stored()
    client.program(name).delete()
    assert_close(functional.hessian(f, x), x.exp())
    client.close()
    assert not stored()


def test_autocast(client):
    matmul, layer = gradwire.torch.function(client, "matmul"), torch.nn.Linear(3, 3)
    x, w = leaf(2, 3, dtype=torch.float32), leaf(3, 3, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        h = layer(x)
        out, resident = matmul(h, w), matmul(h, client.put("w", w))
        assert matmul(h, h.T).dtype == torch.bfloat16
    expected = h.float() @ w
    assert_close((out, resident), (expected, expected))
    assert_close(*(torch.autograd.grad(y.sum(), (h, w)) for y in (out, expected)))


def test_a_sparse_matrix_times_a_dense_one(client):
    f, indices = gradwire.torch.function(client, "sparse_matmul"), [[0, 1, 1], [2, 0, 2]]

    def sparse(values):
        return torch.sparse_coo_tensor(indices, values, (2, 3), check_invariants=True)

    values, x = leaf(3), leaf(3, 2)
    results = [f(sparse(values), x), sparse(values).to_dense() @ x]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), (values, x)) for y in results))

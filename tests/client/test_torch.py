import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional, gradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire import ops
from tests.support.server import wait_for


def leaf(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True)


def test_gradcheck_of_an_op(client, kept):
    f, index = gradwire.torch.function(client, "scatter", reduce="max"), torch.tensor([0, 0, 1])
    assert gradcheck(lambda x, src: f(x=x, index=index, src=src), (leaf(2, 2), leaf(3, 2)))
    assert gradcheck(lambda x: f(x, [1], 0.25, reduce="prod"), leaf(2, 2))
    assert not kept()


def test_gradcheck_of_a_program_with_groups_and_many_results(client):
    def layer(x, w, *, seed):
        y = ops.dropout(ops.tanh(x @ w["a"]), seed=seed)
        return {"x": y, "total": y.sum() * w["b"], "whole": x.astype("int32")}

    f = gradwire.torch.function(client, client.trace(layer, groups={"w": "ab"}), seed=1)
    inputs = (leaf(2, 3), leaf(3, 3), leaf())
    assert gradcheck(lambda x, a, b: tuple(f(x, {"a": a, "b": b}).values()), inputs)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_sparse_tensors(client, op):
    f, values = gradwire.torch.function(client, f"sparse_{op}", axis=1), leaf(4)
    indices = torch.tensor([[1, 0, 0, 1], [2, 0, 1, 2]])

    def sparse(values):
        return torch.sparse_coo_tensor(indices, values, (2, 3), check_invariants=True)

    assert_close(f(sparse(values)), getattr(torch.sparse, op)(sparse(values), 1))
    assert gradcheck(lambda values: f(x=sparse(values)).to_dense(), values)
    assert gradcheck(lambda values: f(indices, values, (2, 3)), values)
    with pytest.raises(TypeError, match="indices, values and shape"):
        gradwire.torch.function(client, op)(sparse(values))


def test_bfloat16(client):
    x = leaf(3, 4, dtype=torch.bfloat16)
    ours, theirs = gradwire.torch.function(client, "tanh")(x.T), torch.tanh(x.T)
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(y, x, x.T.detach()) for y in (ours, theirs)]
    assert_close(*gradients, atol=0.02, rtol=0.02)


def test_inputs_cross_once_and_are_freed_with_the_graph(client, uploads, kept):
    f, x = gradwire.torch.function(client, "exp"), leaf(10_000)
    loss = f(x).sum()
    loss.backward(retain_graph=True)
    assert [each.ttl for each in kept()] == [3600]
    loss.backward()
    assert not kept() and sum(uploads) < 1.1 * x.nbytes
    assert_close(x.grad, 2 * x.exp())


def test_nothing_stays_for_a_backward_that_never_comes(client, kept):
    f, x = gradwire.torch.function(client, "exp", ttl=500), leaf(3)
    with torch.no_grad():
        results = [f(x)]
    results.append(f(x.detach()))
    assert not kept()
    results.append(f(x))
    (name,) = (each.name for each in kept())
    results.clear()
    wait_for(lambda: name not in [each.name for each in client.tensors()])


def test_backward_sends_the_inputs_again_if_they_are_gone(client, kept):
    f, x = gradwire.torch.function(client, "exp"), leaf(3)
    expired, closed = f(x), checkpoint(f, x, use_reentrant=False) + f(x)
    for each in kept():
        client.tensor(each.name).delete()
    expired.sum().backward()
    client.close()
    closed.sum().backward()
    assert_close(x.grad, 3 * x.exp())


def test_backward_sees_the_value_that_a_resident_had(client):
    w, x = client.put("w", np.full(3, 2.0)), leaf(3)
    loss = gradwire.torch.function(client, "multiply")(x, w).sum()
    client.put("w", np.zeros(3))
    loss.backward(retain_graph=True)
    assert x.grad.tolist() == [2, 2, 2]
    client.close()
    with pytest.raises(gradwire.NotFound, match="forward pass"):
        loss.backward()


def test_a_parameter_is_not_silently_left_without_its_gradient(client):
    f, alpha = gradwire.torch.function(client, "add"), torch.tensor(2.0, requires_grad=True)
    with pytest.raises(TypeError, match="alpha is a parameter"):
        f(leaf(2), leaf(2), alpha=alpha)
    with torch.no_grad():
        assert_close(f(leaf(2), leaf(2), alpha=alpha), 3 * leaf(2))


def forward_mode(energy, x):
    with forward_ad.dual_level():
        return energy(forward_ad.make_dual(x.detach(), torch.ones_like(x)))


@pytest.fixture
def energy(client):
    return gradwire.torch.function(client, client.trace(lambda x: (x * x).sum()))


def test_a_parameter_does_not_lose_its_tangent(client):
    add = gradwire.torch.function(client, "add")
    with pytest.raises(TypeError, match="alpha is a parameter"):
        forward_mode(lambda alpha: add([1.0], [2.0], alpha=alpha), leaf())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.jit.trace(f, x),
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: functional.hessian(f, x, vectorize=True),
        lambda f, x: torch.func.functionalize(f)(x),
    ],
)
def test_a_trace_does_not_record_a_constant(energy, transform):
    with pytest.raises(gradwire.TraceError, match="cannot run under"):
        transform(lambda x: energy(x), torch.ones(2))


def test_a_scalar_that_a_trace_closes_over_is_still_trained(client):
    scale, x = leaf(), leaf(3)
    f = gradwire.torch.function(client, client.trace(lambda x: (x * scale).sum()))
    with torch.no_grad():
        scale += 1
    assert_close(f(x), (x * scale).sum())
    assert_close(torch.autograd.grad(f(x), scale)[0], x.sum())
    with pytest.raises(gradwire.TraceError, match="alpha is an op's parameter"):
        client.trace(lambda x: ops.add(x, x, alpha=scale))


def test_tracing_a_module_points_to_export(client):
    model = torch.nn.Linear(2, 2)
    for function in (model, model.forward):
        with pytest.raises(gradwire.TraceError, match=r"gradwire\.torch\.export"):
            client.trace(function)

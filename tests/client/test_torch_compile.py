"""gradwire.torch.function inside torch.compile. Only one test waits for Inductor."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import gradwire
from gradwire import ops
from tests.client.test_torch import leaf

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")


@pytest.fixture
def backend():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def check(compiled, eager, *args):
    leaves = [each for each in args if getattr(each, "requires_grad", False)]
    results = [f(*args) for f in (compiled, eager)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in results))


def test_a_program_with_all_kinds_of_arguments(client, kept, backend):
    scale, offset, handle = leaf(), np.arange(3.0), client.put("w", np.eye(3))

    def layer(x, w, index, *, seed, p=0.25):
        y = ops.dropout(x[index] @ w["a"] @ w["b"], seed=seed, p=p) * scale + offset
        return {"y": y, "whole": y.astype("int32")}

    f = gradwire.torch.function(client, client.trace(layer, groups={"w": "ab"}))

    def model(x, a, seed):
        results = f(x.sin(), {"a": a, "b": handle}, [1, 0, 1], seed=seed)
        return results["y"].cos() + results["whole"]

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for seed in range(2, 6):
        before = backend.frame_count
        check(compiled, model, leaf(2, 3), leaf(3, 3), seed)
    inputs = (leaf(2, 3), leaf(3, 3), 2)
    assert_close(*(torch.autograd.grad(g(*inputs).sum(), scale) for g in (compiled, model)))
    assert backend.frame_count == before and not kept()


def test_one_graph_serves_all_sizes(client, backend):
    f = gradwire.torch.function(client, "segment_reduce", reduce="max")

    def model(x, ids, nodes):
        return f(x, ids, num_segments=nodes.shape[0]) * nodes

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows, nodes in [(7, 4), (9, 5), (5, 6)]:
        check(compiled, model, leaf(rows, 3), torch.arange(rows) % nodes, leaf(nodes, 3))
    assert backend.frame_count == 1


def test_a_size_that_is_computed_ties_the_graph(client, backend):
    f = gradwire.torch.function(client, "reshape", shape=[-1])
    compiled = torch.compile(
        lambda x: f(x).cumsum(0), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (4, 5):
        check(compiled, lambda x: x.flatten().cumsum(0), leaf(rows, 3))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_size_that_the_data_decides(client, backend, fullgraph):
    pool, tanh = (gradwire.torch.function(client, op) for op in ("segment_reduce", "tanh"))

    def model(x, ids):
        return tanh(pool(x * 2, ids)) + 1

    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    for ids in ([0, 0, 1], [4, 0, 1]):
        check(compiled, model, leaf(3, 2), torch.tensor(ids))


def test_a_resident_is_not_frozen_and_its_shape_is_checked(client, backend):
    f, w = gradwire.torch.function(client, "relu"), client.put("w", np.ones(2))
    compiled = torch.compile(lambda: f(w) + 1, backend=backend, fullgraph=True)
    assert compiled().tolist() == [2, 2]
    client.put("w", np.zeros(2))
    assert compiled().tolist() == [1, 1]
    client.put("w", np.zeros(3))
    with pytest.raises(gradwire.TraceError, match=r"\[3\], but was compiled as"):
        compiled()


def test_transforms_and_autocast_inside_the_graph(client, backend):
    f = gradwire.torch.function(client, "matmul")

    def model(x, w):
        hessians = torch.func.hessian(lambda row: f(row, row) ** 2)(x[0] * 2)
        with torch.autocast("cpu", torch.bfloat16):
            return f(x @ w, w), hessians

    inputs = [leaf(rows, 3, dtype=torch.float32).detach() for rows in (2, 3)]
    assert_close(torch.compile(model, backend=backend, fullgraph=True)(*inputs), model(*inputs))


def test_the_default_backend(client, kept):
    f, g = (gradwire.torch.function(client, op) for op in ("softmax", "tanh"))
    compiled = torch.compile(lambda x: g(f(x.T, axis=0)), fullgraph=True)
    check(compiled, lambda x: x.T.softmax(0).tanh(), leaf(2, 3))
    assert not kept()


@pytest.mark.parametrize("strict", [True, False])
def test_export_is_refused(client, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x)

    f = gradwire.torch.function(client, "exp")
    with pytest.raises(Exception, match=r"gradwire\.torch cannot run under"):
        torch.export.export(Model(), (torch.ones(2),), strict=strict)

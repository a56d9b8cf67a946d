"""Values and gradients agree with PyTorch, on the calls where PyTorch is right."""

import numpy as np
import pytest
import torch

from tests.samples import SAMPLERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_REDUCTIONS = {"max": "amax", "min": "amin"}


def _softmax(op, params, x):
    return getattr(torch, op)(x, params["axis"])


def _sparse_softmax(op, params, indices, values, shape):
    # PyTorch fails on huge shapes, and its gradient is wrong for a negative axis.
    indices = torch.stack([row.unique(return_inverse=True)[1] for row in indices])
    axis = params["axis"] % len(shape)
    matrix = torch.sparse_coo_tensor(indices, values).coalesce()
    result = getattr(torch.sparse, op.removeprefix("sparse_"))(matrix, axis).coalesce()
    rows = {tuple(column): row for row, column in enumerate(result.indices().T.tolist())}
    first_seen = dict.fromkeys(map(tuple, indices.T.tolist()))
    return result.values()[[rows[column] for column in first_seen]]


def _by_elements(params, x, index):
    """`x` and `index` as PyTorch takes them: of one rank, stretched, and with no negative index."""
    axis = params["axis"] % x.ndim
    stretch = params["broadcast"] or index.ndim < x.ndim
    if index.ndim < x.ndim:
        index = index.reshape([-1 if other == axis else 1 for other in range(x.ndim)])
    if stretch:
        sizes = [max(pair) for pair in zip(x.shape, index.shape, strict=True)]
        index = index.expand([*sizes[:axis], -1, *sizes[axis + 1 :]])
        x = x.expand([*sizes[:axis], -1, *sizes[axis + 1 :]])
    return x, index, axis


def _gather(op, params, x, index):
    x, index, axis = _by_elements(params, x, index)
    picked = x.gather(axis, index % x.shape[axis])
    return picked * (index != params["ignore_index"]) if "ignore_index" in params else picked


def _take(op, params, x, index):
    return x[(slice(None),) * (params["axis"] % x.ndim) + (index,)]


def _scatter(op, params, x, index, src):
    stretched, index, axis = _by_elements(params, x, index)
    if stretched.shape != x.shape or params["reduce"] == "assign":
        return None
    src = src.expand(index.shape) if params["broadcast"] else src[tuple(map(slice, index.shape))]
    reduce = _REDUCTIONS.get(params["reduce"], params["reduce"])
    index = index % x.shape[axis]
    return x.scatter_reduce(axis, index, src, reduce, include_self=params["include_self"])


def _tensordot(op, params, a, b):
    return torch.tensordot(a, b, (list(params["axes_a"]), list(params["axes_b"])))


def _arithmetic(op, params, a, b, condition=None):
    return (
        torch.where(condition != 0, a, b) if op == "where" else getattr(torch, op)(a, b, **params)
    )


def _activation(op, params, x):
    return getattr(torch.nn.functional if "elu" in op else torch, op)(x, *params.values())


def _total(op, params, x):
    # PyTorch takes an empty list for all axes, and NumPy for none.
    if params["axes"] == ():
        return x.clone()
    return getattr(x, op)(params["axes"], keepdim=params["keepdims"])


def _layout(op, params, **tensors):
    if op == "concat":
        return torch.cat([tensors["a"], tensors["b"]], params["axis"])
    x = tensors["x"]
    if op == "reshape":
        return x.reshape(params["shape"])
    return x.permute(params["axes"] or tuple(reversed(range(x.ndim))))


PEERS = {
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("sparse_softmax", "sparse_log_softmax"), _sparse_softmax),
    **dict.fromkeys(("add", "multiply", "divide", "pow", "where", "matmul"), _arithmetic),
    **dict.fromkeys(
        ("relu", "leaky_relu", "elu", "tanh", "sigmoid", "exp", "log", "sqrt"), _activation
    ),
    **dict.fromkeys(("sum", "mean"), _total),
    **dict.fromkeys(("reshape", "transpose", "concat"), _layout),
    "gather": _gather,
    "take": _take,
    "scatter": _scatter,
    "tensordot": _tensordot,
}


@pytest.mark.parametrize("op", PEERS)
def test_the_reference_agrees_with_pytorch(op):
    compared = 0
    for seed in range(50):
        sample = SAMPLERS[op].sample(seed)
        inputs = {
            name: torch.tensor(array, requires_grad=True)
            if array.dtype.kind == "f"
            else torch.tensor(array.astype(np.int64))
            for name, array in sample.tensors.items()
        }
        grad_out = inputs.pop("grad_out")
        out = PEERS[op](op, sample.params, **inputs)
        if out is None:
            continue
        out.backward(grad_out)
        expected = {f"grad_{name}": t.grad for name, t in inputs.items() if t.requires_grad}
        found = sample.run("numpy")
        for name, tensor in (expected | {"out": out.detach()}).items():
            label = f"{name} of {sample.op} {sample.params}, seed {seed}"
            np.testing.assert_allclose(found[name], tensor, rtol=1e-10, atol=1e-12, err_msg=label)
        compared += 1
    assert compared > 25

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
        return torch.cat([*tensors.values()], params["axis"])
    x = tensors["x"]
    if op == "reshape":
        return x.reshape(params["shape"])
    return x.permute(params["axes"] or tuple(reversed(range(x.ndim))))


def _same_name(op, params, **tensors):
    function = getattr(torch, op, None) or getattr(torch.nn.functional, op)
    return function(*tensors.values(), **params)


def _reduction(op, params, x):
    if params["axes"] == () or x.ndim == 0:
        return x.abs() if op == "vector_norm" else x.clone()
    axes = tuple(range(x.ndim)) if params["axes"] is None else params["axes"]
    own = {name: params[name] for name in ("correction", "ord") if name in params}
    function = getattr(torch.linalg if op == "vector_norm" else torch, _REDUCTIONS.get(op, op))
    return function(x, dim=axes, keepdim=params["keepdims"], **own)


def _cumsum(op, params, x):
    return (
        x.flatten().cumsum(0) if params["axis"] is None or not x.ndim else x.cumsum(params["axis"])
    )


def _slice(op, params, x):
    axis = params["axis"]
    places = range(x.shape[axis])[params["start"] : params["stop"] : params["step"]]
    return x.index_select(axis, torch.tensor(places, dtype=torch.int64))


def _layer_norm(op, params, x, weight=None, bias=None):
    shape = x.shape[-1:] if weight is None else weight.shape
    return torch.nn.functional.layer_norm(x, shape, weight, bias, params["eps"])


def _loss(op, params, x, labels):
    if op == "binary_cross_entropy":
        return torch.nn.functional.binary_cross_entropy_with_logits(x, labels, reduction="none")
    rows = x.reshape(-1, x.shape[-1])
    losses = torch.nn.functional.cross_entropy(rows, labels.flatten(), reduction="none", **params)
    return losses.reshape(labels.shape)


PEERS = {
    **dict.fromkeys(
        (
            "subtract",
            "remainder",
            "maximum",
            "minimum",
            "clip",
            "negative",
            "abs",
            "sign",
            "floor",
            "log1p",
            "expm1",
            "sin",
            "cos",
            "erf",
            "gelu",
            "silu",
            "softplus",
        ),
        _same_name,
    ),
    **dict.fromkeys(("max", "min", "var", "std", "logsumexp", "vector_norm"), _reduction),
    **dict.fromkeys(("cross_entropy", "binary_cross_entropy"), _loss),
    "layer_norm": _layer_norm,
    "cumsum": _cumsum,
    "slice": _slice,
    "stack": lambda op, params, **parts: torch.stack([*parts.values()], params["axis"]),
    "broadcast_to": lambda op, params, x: x.broadcast_to(params["shape"]),
    "einsum": lambda op, params, **tensors: torch.einsum(params["equation"], *tensors.values()),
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

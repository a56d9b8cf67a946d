"""Rows for reductions, products, normalisations and losses."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gradwire.torch._elementwise import scaled
from gradwire.torch._layout import pad, uniform
from gradwire.torch._rows import ROWS, Builder, Size, Unsupported, Value, row
from gradwire.torch._steps import Step

_NONE, _MEAN = 0, 1
# PyTorch has 1e-12 as a float32.
_LEAST_SPREAD = 9.999999960041972e-13


def _axes(x: Value, dim: Any) -> list[int] | None:
    """For PyTorch an empty list means all axes."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(map(x.axis, dims)) if dims and x.rank else None


def _reduce(op: str, b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    source = x if op.startswith("arg") or op in ("any", "all") else b.cast(x)
    return b.cast(b.unary(op, source, axes=_axes(x, dim), keepdims=keepdim))


for _names, _op in {
    "sum sum.dim_IntList": "sum",
    "mean mean.dim": "mean",
    "max amax": "max",
    "min amin": "min",
    "argmax": "argmax",
    "argmin": "argmin",
    "any any.dim any.dims": "any",
    "all all.dim all.dims": "all",
    "logsumexp": "logsumexp",
}.items():
    row(_names)(partial(_reduce, _op))


def _extreme(op: str, b: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Step]:
    """Unlike `amax`, this gives the whole gradient to the first winner."""
    axis = x.axis(dim)
    places = b.unary(op, x, axis=axis, keepdims=True)
    both = [b.add("gather", {"x": x, "index": places}, axis=axis), places]
    rest = [size for other, size in enumerate(b.dims(x)) if other != axis]
    return both if keepdim else [b.reshape(each, rest) for each in both]


row("max.dim")(partial(_extreme, "argmax"))
row("min.dim")(partial(_extreme, "argmin"))


def _spread(
    op: str, b: Builder, x: Value, dim: Any = None, correction: float | None = None,
    keepdim: bool = False,
) -> Step:  # fmt: skip
    correction = 1 if correction is None else correction
    return b.unary(op, x, axes=_axes(x, dim), correction=correction, keepdims=keepdim)


row("var.correction")(partial(_spread, "var"))
row("std.correction")(partial(_spread, "std"))


@row("var_mean.correction")
def _var_mean(b: Builder, x: Value, dim: Any = None, **options: Any) -> list[Step]:
    mean = _reduce("mean", b, x, dim, options.get("keepdim", False))
    return [_spread("var", b, x, dim, **options), mean]


@row("prod prod.dim_int")
def _prod(b: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Step:
    if dim is None or not x.rank:
        rows, axis, sizes = b.reshape(b.cast(x), [-1]), 0, [b.product(b.dims(x))]
    else:
        rows, axis, sizes = b.cast(x), x.axis(dim), b.dims(x)
    ones = b.full([*sizes[:axis], 1, *sizes[axis + 1 :]], 1)
    inputs = {"x": ones, "index": b.full([sizes[axis]], 0, torch.int64), "src": rows}
    out = b.add("scatter", inputs, axis=axis, reduce="prod")
    return out if keepdim and x.rank else b.reshape(out, sizes[:axis] + sizes[axis + 1 :])


@row("cumsum")
def _cumsum(b: Builder, x: Value, dim: int) -> Any:
    return b.unary("cumsum", b.cast(x), axis=x.axis(dim)) if x.rank else b.cast(x)


@row("linalg_vector_norm")
def _norm(b: Builder, x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _length(b, b.cast(x), ord, axes=_axes(x, dim), keepdims=keepdim)


def _length(b: Builder, x: Step, order: float, **over: Any) -> Any:
    if order in (1, 2, math.inf):
        return b.unary("vector_norm", x, ord=order, **over)
    if order == 0:
        return b.unary("sum", b.cast(b.binary("not_equal", x, 0)), **over)
    if order == -math.inf:
        return b.unary("min", b.unary("abs", x), **over)
    # A zero has the gradient 0, however steep the power is there.
    sizes = b.where(b.binary("equal", x, 0), 0, b.unary("abs", b.cast(x, torch.float64)))
    total = b.unary("sum", b.binary("pow", sizes, order), **over)
    return b.cast(b.binary("pow", total, 1 / order))


@row("_cdist_forward")
def _cdist(b: Builder, x: Value, y: Value, p: float, compute_mode: Any) -> Any:
    *outer, width = b.dims(x)
    *others, count, _ = b.dims(y)
    pairs = b.reshape(x, [*outer, 1, width]), b.reshape(y, [*others, 1, count, width])
    return _length(b, b.binary("subtract", *pairs), p, axis=-1)


@row("_pdist_forward")
def _pdist(b: Builder, x: Value, p: float = 2) -> Any:
    places = b.arange(b.size(x, 0))
    pairs = b.unary("nonzero", b.binary("less", b.reshape(places, [-1, 1]), places))
    ends = (b.take(x, b.take(pairs, b.full((), side, torch.int64))) for side in (0, 1))
    return _length(b, b.binary("subtract", *ends), p, axis=-1)


@row("mm bmm matmul mv dot")
def _matmul(b: Builder, x: Value, y: Value) -> Step:
    if b.dtype.is_floating_point:
        return b.binary("matmul", x, y)
    rows, columns = "i" * (x.rank > 1), "k" * (y.rank > 1)
    return b.binary("einsum", x, y, equation=f"...{rows}j,...j{columns}->...{rows}{columns}")


@row("addmm")
def _addmm(b: Builder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Any:
    product = scaled(b, _matmul(b, x, y), alpha)
    return product if beta == 0 else b.binary("add", product, scaled(b, bias, beta))


@row("linear")
def _linear(b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Step:
    product = b.binary("matmul", x, b.unary("transpose", weight))
    return product if bias is None else b.binary("add", product, bias)


@row("bilinear")
def _bilinear(b: Builder, x: Value, y: Value, weight: Value, bias: Value | None = None) -> Step:
    half = b.binary("einsum", x, weight, equation="...i,oij->...oj")
    product = b.binary("einsum", half, y, equation="...oj,...j->...o")
    return product if bias is None else b.binary("add", product, bias)


@row("convolution")
def _convolution(
    b: Builder, x: Value, weight: Value, bias: Value | None, stride: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], transposed: bool, output_padding: Any,
    groups: int,
) -> Step:  # fmt: skip
    """Each window is gathered, which would take too much memory for images."""
    if x.rank != 3 or transposed:
        raise Unsupported("in its transposed form" if transposed else "over several axes")
    (count, _, _), (outputs, inputs, width) = b.dims(x), b.dims(weight)
    padded = pad(b, x, [padding[0]] * 2)
    reach = b.binary("multiply", b.arange(width), dilation[0])
    end = b.binary("subtract", b.unary("size", padded, axis=2), b.unary("max", reach))
    starts = b.add("arange", {}, stop=end, step=stride[0], dtype=torch.int64)
    length, depth = b.unary("size", starts, axis=0), b.product([inputs, width])
    windows = b.take(padded, b.binary("add", b.reshape(reach, [-1, 1]), starts), 2)
    columns = b.reshape(windows, [count, groups, depth, length])
    product = b.binary("matmul", b.reshape(weight, [groups, -1, depth]), columns)
    out = b.reshape(product, [count, outputs, length])
    return out if bias is None else b.binary("add", out, b.reshape(bias, [-1, 1]))


ROWS["gradwire.segment_matmul.default"] = lambda b, x, ids, weight: b.add(
    "segment_matmul", {"x": x, "segment_ids": ids, "weight": weight}
)


def _softmax(op: str, masked: str, b: Builder, x: Value, dim: int, *_: Any) -> Step:
    return b.unary(op, b.cast(x), axis=x.axis(dim), masked=masked)


row("_softmax")(partial(_softmax, "softmax", "nan"))
row("_safe_softmax")(partial(_softmax, "softmax", "zero"))
row("_log_softmax")(partial(_softmax, "log_softmax", "nan"))


@row("native_layer_norm")
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: float
) -> tuple[Any, ...]:
    if len(shape) == 1:
        inputs = {"x": x, "weight": b.cast(weight), "bias": b.cast(bias)}
        return b.add("layer_norm", inputs, eps=eps), None, None
    sizes = b.dims(x)
    rows = b.reshape(x, [*sizes[: -len(shape)], b.product(shape)])
    normal = b.reshape(b.unary("layer_norm", rows, eps=eps), sizes)
    return _affine(b, normal, weight, bias, shape), None, None


def _affine(b: Builder, x: Step, weight: Any, bias: Any, shape: Sequence[Size]) -> Any:
    for op, operand in (("multiply", weight), ("add", bias)):
        if operand is not None:
            x = b.binary(op, x, b.reshape(b.cast(operand, x.dtype), shape))
    return b.cast(x)


def _by_channel(b: Builder, x: Value) -> list[Size]:
    return [b.size(x, 1), *[1] * (x.rank - 2)]


@row("native_group_norm")
def _group_norm(
    b: Builder, x: Value, weight: Any, bias: Any, count: Size, channels: Size, area: Size,
    groups: int, eps: float,
) -> tuple[Any, ...]:  # fmt: skip
    normal = b.unary("layer_norm", b.reshape(x, [count, groups, -1]), eps=eps)
    return _affine(b, b.reshape(normal, b.dims(x)), weight, bias, _by_channel(b, x)), None, None


@row("_native_batch_norm_legit_functional")
def _batch_norm(
    b: Builder, x: Value, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    training: bool, momentum: float, eps: float,
) -> tuple[Any, ...]:  # fmt: skip
    dtype, shape = torch.promote_types(x.dtype, torch.float32), _by_channel(b, x)
    wide, axes = b.cast(x, dtype), [0, *range(2, x.rank)]
    mean = b.unary("mean", wide, axes=axes) if training else b.cast(running_mean, dtype)
    var = b.unary("var", wide, axes=axes) if training else b.cast(running_var, dtype)
    scale = b.binary("divide", 1, b.unary("sqrt", b.binary("add", var, eps)))
    if weight is not None:
        scale = b.binary("multiply", scale, b.cast(weight, dtype))
    out = _affine(b, b.binary("subtract", wide, b.reshape(mean, shape)), scale, bias, shape)
    if not training or running_mean is None:
        return out, None, None, running_mean, running_var

    def moved(old: Value, new: Step) -> Any:
        kept = b.binary("multiply", b.cast(old, dtype), 1 - momentum)
        total = b.binary("add", kept, b.unary("stop_gradient", new), alpha=momentum)
        return b.cast(total, old.dtype)

    count = b.full((), b.product([b.size(x, axis) for axis in axes]), dtype)
    unbiased = b.binary("multiply", var, b.binary("divide", count, b.binary("subtract", count, 1)))
    return out, None, None, moved(running_mean, mean), moved(running_var, unbiased)


@row("_native_batch_norm_legit_no_training")
def _batch_norm_in_eval(b: Builder, *args: Any) -> tuple[Any, ...]:
    x, weight, bias, mean, var, momentum, eps = args
    return _batch_norm(b, x, weight, bias, mean, var, False, momentum, eps)[:3]


@row("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(b: Builder, *args: Any) -> tuple[Any, ...]:
    x, weight, bias, training, momentum, eps = args
    return _batch_norm(b, x, weight, bias, None, None, training, momentum, eps)[:3]


def _reduced(b: Builder, losses: Step, reduction: int) -> Step:
    return (
        losses if reduction == _NONE else b.unary("mean" if reduction == _MEAN else "sum", losses)
    )


@row("nll_loss_forward")
def _nll_loss(
    b: Builder, x: Value, labels: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Any, ...]:
    counted = b.binary("not_equal", labels, ignore_index)
    classes = b.where(counted, labels, 0)
    if x.step.op == "log_softmax" and x.step.params["axis"] == x.rank - 1:
        inputs = {"x": x.step.inputs["x"], "labels": labels}
        losses = b.add("cross_entropy", inputs, ignore_index=ignore_index)
    else:
        index = b.reshape(b.not_negative(classes), [*b.dims(x)[:-1], 1])
        picked = b.reshape(b.add("gather", {"x": x, "index": index}, axis=-1), b.dims(x)[:-1])
        losses = b.where(counted, b.unary("negative", picked), 0)
    weights = b.cast(counted) if weight is None else b.where(counted, b.take(weight, classes), 0)
    losses = losses if weight is None else b.binary("multiply", losses, weights)
    total = b.unary("sum", weights)
    if reduction == _MEAN:
        return b.binary("divide", b.unary("sum", losses), total), total
    return _reduced(b, losses, reduction), total


@row("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    b: Builder, x: Value, labels: Value, weight: Any = None, pos_weight: Any = None,
    reduction: int = _MEAN,
) -> Step:  # fmt: skip
    logits, targets = b.cast(x), b.cast(labels)
    losses = b.add("binary_cross_entropy", {"x": logits, "labels": targets})
    if pos_weight is not None:
        positive = b.binary("multiply", targets, b.unary("softplus", b.unary("negative", logits)))
        extra = b.binary("multiply", positive, b.binary("subtract", b.cast(pos_weight), 1))
        losses = b.binary("add", losses, extra)
    weighted = losses if weight is None else b.binary("multiply", losses, b.cast(weight))
    return _reduced(b, weighted, reduction)


@row("binary_cross_entropy")
def _binary_cross_entropy_of_chances(
    b: Builder, x: Value, labels: Value, weight: Any = None, reduction: int = _MEAN
) -> Any:
    """Near 0 and 1, PyTorch bounds the logarithms in one way and the gradient in another."""
    chances, targets = b.cast(x, torch.float64), b.cast(labels, torch.float64)
    for each in (chances, targets):
        inside = b.binary("equal", b.unary("clip", each, min=0, max=1), each)
        b.conditions[b.unary("all", inside)] = "inputs and targets must be between 0 and 1"
    spread = b.binary("multiply", chances, b.binary("subtract", 1, chances))
    extreme, fixed = b.binary("less", spread, _LEAST_SPREAD), b.unary("stop_gradient", chances)
    usual = b.where(extreme, fixed, chances)
    logs = b.unary("log", usual), b.unary("log1p", b.unary("negative", usual))
    yes, no = (b.unary("clip", each, min=-100) for each in logs)
    losses = b.binary(
        "subtract",
        b.binary("multiply", b.binary("subtract", targets, 1), no),
        b.binary("multiply", targets, yes),
    )
    slope = b.binary("divide", b.binary("subtract", fixed, targets), _LEAST_SPREAD)
    # This is 0, and has that slope.
    line = b.binary("multiply", b.binary("subtract", chances, fixed), slope)
    losses = b.where(extreme, b.binary("add", losses, line), losses)
    if weight is not None:
        losses = b.binary("multiply", losses, b.cast(weight, torch.float64))
    return b.cast(_reduced(b, losses, reduction))


ROWS["gradwire.grad.default"] = lambda b, of, wrt, seed: b.gradients(
    of, wrt, b.cast(seed, of.dtype)
)


@row("topk")
def _topk(
    b: Builder, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Step]:
    """Each slice is a segment. Among equal values, earlier ones come first."""
    if not x.rank:
        raise Unsupported("of a single number")
    axis, sizes = x.axis(dim), b.dims(x)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    others, length = [sizes[each] for each in order[:-1]], sizes[axis]
    keys = b.reshape(b.unary("transpose", x, axes=order), [-1])
    if x.dtype.is_floating_point:
        keys = b.where(b.unary("isnan", keys), math.inf, keys)
        keys = keys if largest else b.unary("negative", keys)
    else:
        # Unlike a negation, this cannot overflow.
        keys = b.cast(keys, torch.int64)
        keys = keys if largest else b.binary("subtract", -1, keys)
    places, width = b.arange(b.product(sizes)), b.full((), length, torch.int64)
    width = b.binary("maximum", width, 1)
    inputs = {"x": keys, "segment_ids": b.binary("floor_divide", places, width)}
    top = b.add("segment_topk", inputs, k=k, num_segments=b.product(others))
    within = b.binary("remainder", b.result(top, "out_index", torch.int64), width)
    back = [order.index(each) for each in range(x.rank)]
    index = b.unary("transpose", b.reshape(within, [*others, k]), axes=back)
    return [b.add("gather", {"x": x, "index": index}, axis=axis), index]


@row("sort")
def _sort(b: Builder, x: Value, dim: int = -1, descending: bool = False) -> list[Step]:
    return _topk(b, x, b.size(x, dim) if x.rank else 1, dim, descending)


@row("sort.stable")
def _stable_sort(b: Builder, x: Value, stable: bool | None, **options: Any) -> list[Step]:
    return _sort(b, x, **options)


@row("_unique2")
def _unique(
    b: Builder, x: Value, sorted: bool = True, return_inverse: bool = False,
    return_counts: bool = False,
) -> list[Any]:  # fmt: skip
    count = b.product(b.dims(x))
    flat = Value(b.reshape(x, [count]), (math.prod(x.shape),))
    values, order = _sort(b, flat)
    places = b.arange(count)
    earlier = b.take(values, b.binary("subtract", places, 1))
    is_new = b.binary("not_equal", values, earlier), b.binary("equal", places, 0)
    starts = b.binary("logical_or", *is_new)
    firsts = b.unary("reshape", b.unary("nonzero", starts), shape=[-1])
    runs = b.binary("subtract", b.unary("cumsum", b.cast(starts, torch.int64), axis=0), 1)
    inverse = b.reshape(b.segments(runs, order, count), b.dims(x))
    counts = b.segments(b.full([count], 1, torch.int64), runs, b.unary("size", firsts, axis=0))
    nothing = b.full([0], 0, torch.int64)
    return [
        b.take(values, firsts),
        inverse if return_inverse else nothing,
        counts if return_counts else nothing,
    ]


@row("randperm")
def _randperm(b: Builder, count: Size) -> Any:
    inputs = {"x": uniform(b, [count]), "segment_ids": b.full([count], 0, torch.int64)}
    top = b.add("segment_topk", inputs, k=count, num_segments=1)
    return b.cast(b.reshape(b.result(top, "out_index", torch.int64), [count]))


@row("segment_reduce")
def _segment_reduce(
    b: Builder, x: Value, reduce: str, lengths: Any = None, indices: Any = None,
    offsets: Any = None, axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> Step:  # fmt: skip
    """PyG pools this way where it is given a `ptr`."""
    if offsets is None or offsets.rank != 1 or axis or initial not in (None, 0):
        raise Unsupported("other than by offsets along the first axis")
    reduce = reduce.removeprefix("a")
    out = b.add("segment_reduce", {"x": x, "offsets": offsets}, reduce=reduce)
    if reduce == "sum" or (initial == 0 and reduce == "mean"):
        return out
    if initial is not None:
        raise Unsupported(f"with {reduce} and an initial value")
    ends, starts = b.unary("slice", offsets, start=1), b.unary("slice", offsets, stop=-1)
    empty = b.reshape(b.binary("equal", ends, starts), [-1, *[1] * (x.rank - 1)])
    return b.where(empty, {"max": -math.inf, "min": math.inf, "prod": 1}.get(reduce, math.nan), out)

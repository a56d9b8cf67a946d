"""Rows for operators that make tensors, or only rearrange them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradwire.torch._rows import Builder, Size, Unsupported, Value, row
from gradwire.torch._steps import SEED, Step

# How PyTorch writes a slice with no end.
_NO_END = (1 << 63) - 1


def _long_axes(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _reshaped(b: Builder, x: Value, sizes: Sequence[Size]) -> Value:
    if b.shape == x.shape:
        return x
    before, after = _long_axes(x.shape), _long_axes(b.shape)
    vector = x.vector_along(before[0]) if len(before) == len(after) == 1 else None
    if vector is not None and len(b.shape) == 1:
        return Value(vector, b.shape)
    return Value(b.reshape(x, sizes), b.shape, (vector, after[0]) if vector else None)


@row("view _unsafe_view reshape")
def _view(b: Builder, x: Value, size: Sequence[Size]) -> Value:
    # The server sees more easily that an axis stays whole if its size is named.
    known = [n if isinstance(n, int) else b.sizes.get(n, -1) for n in b.shape]
    return _reshaped(b, x, [k if n == -1 else n for n, k in zip(size, known, strict=True)])


@row("unsqueeze")
def _unsqueeze(b: Builder, x: Value, dim: int) -> Value:
    sizes = b.dims(x)
    sizes.insert(dim % (x.rank + 1), 1)
    return _reshaped(b, x, sizes)


@row("squeeze.dims squeeze.dim")
def _squeeze(b: Builder, x: Value, dim: int | Sequence[int]) -> Value:
    axes = {x.axis(each) for each in ([dim] if isinstance(dim, int) else dim)}
    for axis in axes if x.rank else ():
        if not isinstance(x.shape[axis], int) and len(b.shape) > x.rank - len(axes):
            # Export takes it that a size which the data decides is not 1.
            reason = "squeeze() met an axis of size 1 that the data decides: name the axis to drop"
            b.conditions[b.binary("not_equal", b.size(x, axis), 1)] = reason
    return _reshaped(b, x, [n for axis, n in enumerate(b.dims(x)) if n != 1 or axis not in axes])


@row("expand")
def _expand(b: Builder, x: Value, size: Sequence[Size], implicit: bool = False) -> Value:
    if b.shape == x.shape:
        return x
    new = len(size) - x.rank
    sizes = [b.size(x, axis - new) if n == -1 else n for axis, n in enumerate(size)]
    vector, axis = (x.step, 0) if x.rank == 1 else x.spread or (None, 0)
    stays = vector is not None and x.shape[axis] == b.shape[axis + new]
    spread = (vector, axis + new) if vector is not None and stays else None
    return Value(b.unary("broadcast_to", x, shape=sizes), b.shape, spread)


@row("permute")
def _permute(b: Builder, x: Value, dims: Sequence[int]) -> Any:
    axes = [x.axis(dim) for dim in dims]
    return x if axes == sorted(axes) else b.unary("transpose", x, axes=axes)


@row("slice.Tensor")
def cut(
    b: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Any:
    start, end = start or None, None if end == _NO_END else end
    if start is None and end is None and step == 1:
        return x
    if isinstance(step, Step):
        raise Unsupported("with a step that is a size")
    return b.unary("slice", x, axis=x.axis(dim), start=start, stop=end, step=step)


@row("select.int")
def _select(b: Builder, x: Value, dim: int, index: Size) -> Step:
    axis = x.axis(dim)
    if isinstance(index, Step) or not isinstance(x.shape[axis], int):
        return b.take(x, b.full((), index, torch.int64), axis)
    start = index % x.shape[axis]
    rest = [size for other, size in enumerate(b.dims(x)) if other != axis]
    return b.unary("reshape", cut(b, x, axis, start, start + 1), shape=rest)


@row("split_with_sizes")
def _split(b: Builder, x: Value, split_sizes: Sequence[Size], dim: int = 0) -> list[Step]:
    parts: list[Step] = []
    start: Size = 0
    for size in split_sizes:
        both_known = isinstance(start, int) and isinstance(size, int)
        end = start + size if both_known else b.binary("add", start, size)  # type: ignore[operator]
        parts.append(cut(b, x, dim, start, end))
        start = end
    return parts


@row("flip")
def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Step:
    out = x.step
    for dim in dims if x.rank else ():
        out = b.unary("slice", out, axis=x.axis(dim), step=-1)
    return out


def _joined(b: Builder, parts: Sequence[Step], axis: int) -> Step:
    if len(parts) == 1:
        return parts[0]
    return b.add("concat", {f"x.{place}": part for place, part in enumerate(parts)}, axis=axis)


@row("cat")
def _cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Step:
    # PyTorch lets an empty vector go with tensors of any rank.
    parts = [b.cast(each) for each in tensors if each.rank == len(b.shape)]
    return _joined(b, parts, dim % len(b.shape))


@row("repeat")
def _repeat(b: Builder, x: Value, repeats: Sequence[Size]) -> Step:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.rank) + b.dims(x), strict=True))
    spaced = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = b.unary("broadcast_to", spaced, shape=[n for pair in pairs for n in pair])
    return b.reshape(copies, [b.product(pair) for pair in pairs])


@row("constant_pad_nd")
def pad(b: Builder, x: Value, widths: Sequence[Any], value: float = 0) -> Step:
    """A negative width cuts."""
    out = x.step
    for axis, *ends in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        if any(isinstance(n, Step) or n < 0 for n in ends):
            ends = [b.full((), n, torch.int64) for n in ends]
            front, back = (b.binary("minimum", n, 0) for n in ends)
            stop = b.binary("add", back, b.size(x, axis))
            out = b.unary("slice", out, axis=axis, start=b.unary("negative", front), stop=stop)
            ends = [b.binary("maximum", n, 0) for n in ends]
        sizes: list[Size] = [b.unary("size", out, axis=other) for other in range(x.rank)]
        first, last = (
            [b.full([*sizes[:axis], n, *sizes[axis + 1 :]], value)]
            if isinstance(n, Step) or n > 0
            else []
            for n in ends
        )
        out = _joined(b, [*first, out, *last], axis)
    return out


@row("copy")
def _copy(b: Builder, x: Value, src: Value, non_blocking: bool = False) -> Any:
    return b.cast(src) if src.shape == x.shape else b.full(b.dims(x), src)


@row("full")
def _full(b: Builder, size: Sequence[Size], fill_value: Any) -> Step:
    return b.full(size, fill_value)


@row("full_like fill.Scalar fill.Tensor")
def _full_like(b: Builder, x: Value, fill_value: Any) -> Step:
    return b.full(b.dims(x), fill_value)


@row("empty.memory_format empty_strided empty_permuted")
def _empty(b: Builder, size: Sequence[Size], order: Any = None) -> Step:
    return b.full(size, 0)


@row("scalar_tensor")
def _scalar(b: Builder, value: Any) -> Step:
    return b.full((), value)


@row("arange.start_step")
def _arange(b: Builder, start: Any, end: Any, step: Any = 1) -> Any:
    sizes = [each for each in (start, end) if isinstance(each, Step)]
    if not isinstance(step, Step) and not any(each.dtype.is_floating_point for each in sizes):
        return b.add("arange", {}, start=start, stop=end, step=step, dtype=b.dtype)
    # The server's op takes only whole numbers from other steps, and only as its ends.
    first, last, gap = (b.full((), each, torch.float64) for each in (start, end, step))
    fewer = b.unary("floor", b.binary("divide", b.binary("subtract", first, last), gap))
    places = b.cast(b.arange(b.cast(b.unary("negative", fewer), torch.int64)), torch.float64)
    return b.cast(b.binary("add", b.binary("multiply", places, gap), first))


def uniform(b: Builder, size: Sequence[Size], dtype: torch.dtype = torch.float64) -> Step:
    return b.add("uniform", {}, distinct=True, shape=size, seed=SEED, dtype=dtype)


@row("rand rand_like")
def _rand(b: Builder, size: Any) -> Step:
    return uniform(b, b.dims(size) if isinstance(size, Value) else size, b.dtype)


@row("randn randn_like")
def _randn(b: Builder, size: Any) -> Any:
    """The Box-Muller transform."""
    size = b.dims(size) if isinstance(size, Value) else size
    log = b.unary("log1p", b.unary("negative", uniform(b, size)))
    radius = b.unary("sqrt", b.binary("multiply", log, -2))
    cosine = b.unary("cos", b.binary("multiply", uniform(b, size), 2 * math.pi))
    return b.cast(b.binary("multiply", radius, cosine))


@row("uniform")
def _uniform(b: Builder, x: Value, low: float = 0, high: float = 1) -> Step:
    return b.binary("add", b.binary("multiply", _rand(b, x), high - low), low)


@row("normal_functional")
def _normal(b: Builder, x: Value, mean: float = 0, std: float = 1) -> Step:
    return b.binary("add", b.binary("multiply", _randn(b, x), std), mean)


@row("normal.Tensor_float normal.Tensor_Tensor")
def _normal_around(b: Builder, mean: Value, std: Any = 1) -> Step:
    """As in PyTorch, no gradient passes."""
    if b.shape != mean.shape:
        raise Unsupported("with a deviation that is larger than the mean")
    noise = b.binary("multiply", _randn(b, mean), b.cast(std))
    return b.unary("stop_gradient", b.binary("add", noise, b.cast(mean)))


@row("exponential")
def _exponential(b: Builder, x: Value, lambd: float = 1) -> Any:
    log = b.unary("log1p", b.unary("negative", uniform(b, b.dims(x))))
    return b.cast(b.binary("divide", log, -lambd))


@row("bernoulli bernoulli.p")
def _bernoulli(b: Builder, x: Value, p: float | None = None) -> Any:
    chance = b.cast(x, torch.float64) if p is None else p
    return b.cast(b.binary("less", uniform(b, b.dims(x)), chance))


@row("randint randint.low")
def _randint(b: Builder, *args: Any) -> Any:
    *ends, size = args
    low, high = (b.full((), end, torch.float64) for end in [0, *ends][-2:])
    span = b.binary("multiply", uniform(b, size), b.binary("subtract", high, low))
    return b.cast(b.binary("add", b.unary("floor", span), low))


@row("dropout native_dropout")
def _dropout(b: Builder, x: Value, p: float, train: bool | None) -> Any:
    keeps_all = train is False or p == 0
    out = x if keeps_all else b.unary("dropout", x, distinct=True, p=p, seed=SEED)
    return (out, None) if isinstance(b.example, tuple | list) else out

"""Reductions along axes other than the sum. As with `total`, the axes stay, with size 1.

But for the extremes and the running sum, they take no half type.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from app.graph.core import Gradients, Kind, Node, Primitive, Value, stop_gradient, with_gradient
from app.graph.layout import transpose
from app.graph.sizes import Dim, Dims, count_of
from app.graph.softmax import Variant, softmax
from app.graph.totals import total
from app.kernels.host import OnHost
from app.kernels.interface import Backend, Scatter
from app.tensors import FLOAT32, FLOAT64, HALVES, INT64, Array, is_float, name_of

Axes = Sequence[int]
Extreme = Literal["max", "min"]

# The squares of float64 values from 1 / _FAR to _FAR can be summed as they are.
_FAR, _RESCALE = 2.0**400, 2.0**600
# From these sizes on, a call of NumPy's for each row is worth its cost.
_LONG_ROW, _WIDE_SLICE = 16, 512


def length_of(x: Value, axes: Axes) -> Dim:
    return count_of(x.shape[axis] for axis in axes)


def as_rows(x: Value, axis: int) -> Value:
    """A matrix whose rows hold the axes from this one on. Work on such rows fuses into one pass."""
    return x.reshape((count_of(x.shape[:axis]), count_of(x.shape[axis:])))


def _kept(x: Value, axes: Axes) -> Dims:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _parts(x: Value, axes: Axes) -> tuple[list[int], ...]:
    """The axes that go before these, these, and those that go after."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    before = [axis for axis in kept if axis < max(axes, default=0)]
    return before, sorted(axes), kept[len(before) :]


def _as_one_axis(x: Value, axes: Axes) -> Value:
    """In the form (outer, n, inner)."""
    parts = _parts(x, axes)
    order = [axis for part in parts for axis in part]
    return transpose(x, order).reshape(tuple(length_of(x, part) for part in parts))


def _as_before(joined: Value, x: Value, axes: Axes) -> Value:
    """Undoes `_as_one_axis`."""
    order = [axis for part in _parts(x, axes) for axis in part]
    apart = joined.reshape(tuple(x.shape[axis] for axis in order))
    return transpose(apart, [order.index(axis) for axis in range(x.rank)])


def _extreme(backend: Backend, x: Array, out: Array, which: Extreme) -> None:
    _, length, inner = x.shape
    if x.size == 0:
        backend.zero(out)
    elif isinstance(backend, OnHost) and inner == 1 and length >= _LONG_ROW and not _is_half(x):
        # Along a row NumPy is vectorised, and a scatter is not.
        getattr(np, which)(x, axis=1, keepdims=True, out=out)
    else:
        zeros = backend.empty((1, length, 1), INT64)
        backend.zero(zeros)
        backend.scatter(Scatter(which, 1, zeros, x, out))


def _is_half(x: Array) -> bool:
    return name_of(x.dtype) in HALVES


def _wins(x: Value, best: Value) -> Value:
    x = x.rounded()
    return x.equals(best.rounded()) | ~x.equals(x)


def _extreme_vjp(node: Node, g: Value) -> Gradients:
    wins, g = _wins(node.operand(0), node.results[0]), g.widened()
    return [wins.select(g / total(wins.astype(g.dtype), [1]), 0)]


_EXTREME = Primitive("extreme", _extreme, _extreme_vjp)


def extreme(x: Value, axes: Axes, which: Extreme) -> Value:
    """NaN wins, and ties share the gradient. Of nothing it is 0."""
    joined = _as_one_axis(x, axes)
    out = x.graph.add(_EXTREME, (joined,), x.dtype, _kept(joined, [1]), which=which)
    return out.reshape(_kept(x, axes))


def place_of_extreme(x: Value, axes: Axes, which: Extreme) -> Value:
    """The first one's, counted through these axes in row-major order."""
    joined = _as_one_axis(x, axes)
    length = joined.shape[1]
    wins = _wins(joined, extreme(joined, [1], which))
    places = wins.select(x.graph.positions((length, 1), INT64), length)
    return extreme(places, [1], "min").reshape(_kept(x, axes))


def centered(x: Value, axes: Axes) -> Value:
    """`x` less its mean. A second pass takes out the rounding of a mean that is far from 0."""
    rough = x - total(x, axes, mean=True)
    exact = rough - total(rough, axes, mean=True)
    return with_gradient(exact, x, lambda g, y: g - total(g, axes, mean=True))


def squares(x: Value, axes: Axes) -> Value:
    """Their sum, as float64, in which the square of a float32 is exact."""
    wide = x.astype(FLOAT64)
    return total(wide * wide, axes)


def root_of_squares(x: Value, axes: Axes, divisor: Value) -> Value:
    """sqrt(sum(x * x) / divisor), as float64, even where the squares would leave its range."""
    if x.dtype == FLOAT32:
        return (squares(x, axes) / divisor).apply("sqrt")
    size = total(abs(x), axes)
    scale = (size > _FAR).select(1 / _RESCALE, (size < 1 / _FAR).select(_RESCALE, x.like(1)))
    return (squares(x * scale, axes) / divisor).apply("sqrt") / scale


def root_mean_square(x: Value, axes: Axes, divisor: Value) -> Value:
    """`root_of_squares` in the dtype of `x`. Where it is 0, so are its derivatives."""

    def rule(g: Value, y: Value) -> Value:
        zero = y.equals(0)
        return x / zero.select(1, y) * zero.select(0, g / divisor.astype(x.dtype))

    return with_gradient(root_of_squares(x, axes, divisor).astype(x.dtype), x, rule)


def logsumexp(x: Value, axes: Axes) -> Value:
    """Of nothing, or of masks alone, it is -inf with the gradient 0."""
    if length_of(x, axes) == 0:
        return x.graph.full(_kept(x, axes), -math.inf, x.dtype)
    top = stop_gradient(extreme(x, axes, "max"))
    # The greatest terms are 1, and are counted apart, so that a result near 0 keeps its digits.
    is_top = x.equals(top)
    rest = total(is_top.select(0, (x - top).apply("exp")), axes)
    out = top + (rest + (total(is_top.astype(x.dtype), axes) - 1)).apply("log1p")

    def rule(g: Value, y: Value) -> Value:
        weights = softmax(_as_one_axis(x, axes), None, Variant(False, True, 1))
        weights = _as_before(weights, x, axes)
        return weights.equals(0).select(0, weights * g, "where")

    return with_gradient(out, x, rule)


def _running_sum(backend: Backend, x: Array, out: Array, axis: int, backwards: bool) -> None:
    """On the host. Floats add up in float64."""
    if x.size == 0:
        return
    wide = backend.empty(x.shape, FLOAT64 if is_float(x.dtype) else x.dtype)
    backend.copy(x, wide)
    sums = backend.fetch(wide)
    view = np.flip(sums, axis) if backwards else sums
    if math.prod(x.shape[axis + 1 :]) < _WIDE_SLICE:
        np.cumsum(view, axis, sums.dtype, out=view)
    else:
        for before, current in itertools.pairwise(np.moveaxis(view, axis, 0)):
            current += before
    backend.copy(backend.upload(sums), out)


def _running_sum_vjp(node: Node, g: Value) -> Gradients:
    return [running_sum(g, node.params["axis"], not node.params["backwards"])]


_RUNNING_SUM = Primitive("running_sum", _running_sum, _running_sum_vjp)


def running_sum(x: Value, axis: int, backwards: bool = False) -> Value:
    return x.graph.add(_RUNNING_SUM, (x,), x.dtype, x.shape, axis=axis, backwards=backwards)


def _nonzero(backend: Backend, flags: Array, count: int) -> Array:
    """On the host."""
    out = backend.empty((flags.ndim, count), INT64)
    rest = np.flatnonzero(backend.fetch(flags))
    for axis in range(flags.ndim - 1, 0, -1):
        backend.copy(backend.upload(rest % flags.shape[axis]), out[axis])
        rest //= flags.shape[axis]
    backend.copy(backend.upload(rest), out[0])
    return out


_NONZERO = Primitive("nonzero", _nonzero, kind=Kind.RETURNS)
_COUNT = Primitive(
    "count_nonzero", lambda backend, x: int(np.count_nonzero(backend.fetch(x))), kind=Kind.MEASURES
)


def nonzero(flags: Value) -> Value:
    """The coordinates of the true elements, as (rank, count)."""
    count = flags.graph.measure(_COUNT, flags)
    return flags.graph.add(_NONZERO, (flags,), INT64, (flags.rank, count), count=count)

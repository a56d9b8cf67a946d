"""The reductions of segments, as gathers, scatters and element-wise work that can be fused."""

import math
from typing import Literal

from app.graph.core import Value, stop_gradient, with_gradient
from app.graph.indexing import Reducer
from app.graph.segments import Segments
from app.ops.record import Setting
from app.tensors import FLOAT64

_MEAN, _MAX = Reducer("mean"), Reducer("max")


def product(x: Value, segments: Segments) -> Value:
    ones = x.graph.full((segments.count + segments.padded, *x.shape[1:]), 1, x.dtype)
    return segments.reduced(x, Reducer("prod"), ones)


def logsumexp(x: Value, segments: Segments) -> Value:
    x = x.widened()
    greatest = segments.reduced(stop_gradient(x), _MAX)
    top = segments.spread(greatest)
    shifted = x - top
    # What that subtraction rounded away would show in the exponential of a large difference.
    taken = shifted - x
    lost = stop_gradient((x - (shifted - taken)) - (top + taken))
    counts = ~(x.equals(-math.inf) | shifted.equals(-math.inf))
    # The greatest terms are 1. They are counted apart, or they would swallow the small ones.
    ones = (counts & ~(x < top)).astype(x.dtype)
    term = shifted.apply("exp")
    rest = segments.reduced(counts.select((term - ones) + term * lost, 0, "where"))
    ties = segments.reduced(ones)
    nothing = ties.equals(0)
    out = greatest + nothing.select(0, rest + (ties - 1)).apply("log1p")
    return nothing.select(-math.inf, greatest.equals(math.inf).select(math.inf, out))


def dispersion(
    x: Value, segments: Segments, reduce: Literal["var", "std"], correction: Setting
) -> Value:
    """Narrower floats are taken in float64, where no mean loses digits and no square overflows."""
    scale = None
    if x.dtype == FLOAT64:
        x = x - segments.spread(segments.reduced(stop_gradient(x), _MEAN))
        if reduce == "std":
            scale = segments.reduced(abs(stop_gradient(x)), _MAX)
            scale = scale.equals(0).select(1, scale)
            x = x / segments.spread(scale)
    x = x.astype(FLOAT64)
    deviation = x - segments.spread(segments.reduced(x, _MEAN))
    # The mean passes no gradient, as the deviations add up to 0.
    squares = with_gradient(
        segments.reduced(deviation * deviation), x, lambda g, y: deviation * segments.spread(g + g)
    )
    rows = segments.reduced(x.graph.full(x.shape[:1], 1, FLOAT64))
    free = rows - correction.value(FLOAT64)
    divisor = rows.equals(0).select(1, (free > 0).select(free, math.nan))
    out = squares / divisor.reshape((*rows.shape, *[1] * (x.rank - 1)))
    if reduce == "std":
        flat = out.equals(0)
        out = flat.select(0, flat.select(1, out).apply("sqrt"))
    return out if scale is None else out * scale

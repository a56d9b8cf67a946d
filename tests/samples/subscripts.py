"""Random subscripts, and operands for the ops on bits."""

import numpy as np

from gradwire._subscripts import subscript
from tests.support.sampling import of_the_terms, sampler


def random_key(draw, shape):
    """One that NumPy accepts. Its tensors broadcast, as each picks `count` elements or one."""
    items, axis, count = [], 0, draw.pick(0, 1, 2, 3, 3)
    while axis < len(shape):
        size, kind = shape[axis], draw.pick("slice", "slice", "integer", "ids", "mask", "new")
        span = draw.pick(1, 2) if kind == "mask" else int(kind != "new")
        if kind == "new":
            items.append(None)
        elif kind == "mask" and np.prod(masked := shape[axis : axis + span]) >= count:
            items.append((draw.rng.permutation(int(np.prod(masked))) < count).reshape(masked))
        elif kind in ("integer", "ids") and size:
            ids = draw.ids(draw.pick((count,), (2, 1), ()), size, wrap=True)
            items.append(ids if kind == "ids" else int(draw.rng.integers(-size, size)))
        else:
            ends = (draw.pick(None, None, int(draw.rng.integers(-5, 6))) for _ in range(2))
            items.append(slice(*ends, draw.pick(None, None, 2, -1)))
            span = 1
        axis += span
    place = int(draw.rng.integers(len(items) + 1))
    skipped = place + (place < len(items) and isinstance(items[place], slice) and draw.pick(0, 1))
    return tuple(draw.pick(items, items[:place], [*items[:place], ..., *items[skipped:]]))


@sampler("getitem", scale=of_the_terms)
def _getitem(draw, op):
    x = draw.values(draw.shape())
    indices, params = subscript(random_key(draw, x.shape), lambda each: False)
    return {"x": x, **indices}, {"key": params["key"]}


@sampler("bitwise_and", "bitwise_or", "bitwise_xor")
def _two_operands(draw, op):
    shape = draw.shape()
    return {"a": draw.values(shape), "b": draw.values(draw.stretchable(shape))}, {}


@sampler("bitwise_invert")
def _one_operand(draw, op):
    return {"x": draw.values(draw.shape())}, {}

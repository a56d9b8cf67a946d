"""Matrix products."""

from tests.support.sampling import of_the_terms, sampler


@sampler("tensordot", scale=of_the_terms, wild=False)
def tensordot(draw, op):
    a = draw.values(draw.shape((0, 1, 2, 3, 4)))
    axes_a = [int(axis) for axis in draw.rng.permutation(a.ndim)[: draw.rng.integers(a.ndim + 1)]]
    sizes = [a.shape[axis] for axis in axes_a] + [
        draw.pick(1, 3, 4) for _ in range(draw.pick(0, 1, 2))
    ]
    order = draw.rng.permutation(len(sizes)).tolist()
    b = draw.values(tuple(sizes[place] for place in order))
    axes_b = [order.index(place) - draw.pick(0, b.ndim) for place in range(len(axes_a))]
    return {"a": a, "b": b}, {"axes_a": tuple(axes_a), "axes_b": tuple(axes_b)}


@sampler("matmul", scale=of_the_terms, wild=False)
def matmul(draw, op):
    a = draw.values(draw.shape())
    columns = draw.pick(1, 3, 4)
    stack = (*draw.stretchable(a.shape[:-2]), a.shape[-1], columns)
    return {"a": a, "b": draw.values(draw.pick(a.shape[-1:], stack, stack))}, {}

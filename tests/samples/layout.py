"""Ops that move or convert values."""

from tests.support.sampling import sampler


@sampler("transpose")
def transpose(draw, op):
    x = draw.values(draw.shape())
    return {"x": x}, {"axes": draw.pick(None, tuple(draw.rng.permutation(x.ndim).tolist()))}


@sampler("reshape")
def reshape(draw, op):
    x = draw.values(draw.shape())
    shape = draw.rng.permutation(x.shape).tolist()
    if x.size:
        shape[draw.axis(x.ndim)] = -1
    return {"x": x}, {"shape": tuple(shape)}


@sampler("concat")
def concat(draw, op):
    a = draw.values(draw.shape())
    axis, shape = draw.axis(a.ndim), list(a.shape)
    shape[axis] = draw.pick(0, 1, 3)
    return {"a": a, "b": draw.values(tuple(shape))}, {"axis": axis}


@sampler("cast")
def cast(draw, op):
    return {"x": draw.values(draw.shape())}, {"dtype": draw.pick("float64", "float32", "int32")}


@sampler("stop_gradient", smooth=False)
def stop_gradient(draw, op):
    return {"x": draw.values(draw.shape())}, {}

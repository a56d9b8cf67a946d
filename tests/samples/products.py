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


_EQUATIONS = (
    "ij->ji", "ii", "ii->i", "iji->j", "ijk->", "...i->...", "ij,jk", "ji,kj->ki", "bij,bjk->bik",
    "bhqd,bhkd->bhqk", "nhd,hd->nh", "i,i", "i,j->ji", "ij,->ji", "...ij,...jk", "iij,jkl->ki",
    "i...,i...->...", "aB,Bc", "ijk,kjl->li",
)  # fmt: skip


@sampler("einsum", scale=of_the_terms)
def einsum(draw, op):
    equation = draw.pick(*_EQUATIONS)
    left = equation.partition("->")[0].replace("...", "yz")
    letters = sorted(set(left) - {","})
    sizes = {letter: draw.pick(1, 2, 3, 4, 17 if draw.wild else 2) for letter in letters}
    if draw.large or draw.wild:
        sizes[draw.pick(*letters)] = 300 if draw.large else draw.pick(0, 5, 5, 5)
    tensors = {}
    for name, term in zip("ab", left.split(","), strict=False):
        stretched = draw.pick(*term, *"....") if len(set(term)) == len(term) else ""
        tensors[name] = draw.values(tuple(1 if x == stretched else sizes[x] for x in term))
    return tensors, {"equation": equation}

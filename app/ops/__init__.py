"""The ops, one file a family. To add one, write its record and list it in its file's `OPS`."""

from app.errors import Code, Problem, excerpt
from app.ops import (
    activations,
    arithmetic,
    bits,
    comparisons,
    control,
    einsum,
    gather,
    layers,
    layout,
    matmul,
    scatter,
    segment,
    sizes,
    softmax,
    sparse,
    sparse_products,
    statistics,
    subscripts,
    tensordot,
    totals,
)
from app.ops.record import Op

_FAMILIES = (
    softmax, sparse, sparse_products, segment, gather, subscripts, scatter, tensordot, matmul,
    einsum, arithmetic, activations, comparisons, bits, totals, statistics, layout, sizes, layers,
    control,
)  # fmt: skip
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}
_ALIASES = {alias: op for op in OPS.values() for alias in op.aliases}


def find_op(name: str) -> Op:
    op = OPS.get(name) or _ALIASES.get(name)
    if op is None:
        raise Problem(
            Code.UNKNOWN_OP, f"there is no op {excerpt(name)}; the ops are {', '.join(OPS)}"
        )
    return op

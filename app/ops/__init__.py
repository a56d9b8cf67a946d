"""The ops, one file a family. To add one, write its record and list it in its file's `OPS`."""

from app.errors import Code, Problem, excerpt
from app.ops import gather, scatter, segment, softmax, sparse, tensordot
from app.ops.record import Op

OPS: dict[str, Op] = {
    op.name: op
    for family in (softmax, sparse, segment, gather, scatter, tensordot)
    for op in family.OPS
}
_ALIASES = {alias: op for op in OPS.values() for alias in op.aliases}


def find_op(name: str) -> Op:
    op = OPS.get(name) or _ALIASES.get(name)
    if op is None:
        raise Problem(
            Code.UNKNOWN_OP, f"there is no op {excerpt(name)}; the ops are {', '.join(OPS)}"
        )
    return op

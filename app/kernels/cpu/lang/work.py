"""How the threads of one launch share its chunks.

Each thread calls the kernel once, and the kernel claims chunk after chunk from a shared counter.
So threads balance themselves, and Python's lock is taken once a thread, not once a chunk.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from app.kernels.cpu.lang.kernel import Indices
from app.kernels.cpu.lang.types import I64, builtin
from app.tensors import Array

Work = Indices

_NEXT, _COUNT, _CANCEL_ADDRESS = range(3)
# A slot that a kernel sets to tell its caller that it met something, such as a bad index.
FLAG = 3


def new_work(chunks: int, cancel_address: int) -> Array:
    return np.array([0, chunks, cancel_address, 0], np.int64)


class _ClaimsType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("claims", types.int64)


@register_model(_ClaimsType)
class _ClaimsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _ClaimsType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@builtin
def claims(typing: Any, work: Any) -> Any:
    """Iterate over chunk numbers that no other thread has, until none is left or a cancel."""
    return _ClaimsType()(work), lambda context, builder, signature, args: args[0]


@lower_builtin("iternext", _ClaimsType)
@iternext_impl(RefType.UNTRACKED)
def _claim(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    def slot(number: int) -> Any:
        return builder.gep(args[0], [I64(number)])

    # Sequentially consistent, which also completes the last chunk's streaming stores.
    chunk = builder.atomic_rmw("add", slot(_NEXT), I64(1), "seq_cst")
    flag = builder.inttoptr(builder.load(slot(_CANCEL_ADDRESS)), args[0].type)
    wanted = builder.icmp_signed("==", builder.load_atomic(flag, "monotonic", 8), I64(0))
    exists = builder.icmp_signed("<", chunk, builder.load(slot(_COUNT)))
    result.set_valid(builder.and_(wanted, exists))
    result.yield_(chunk)

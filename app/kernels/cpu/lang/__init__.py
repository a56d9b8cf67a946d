"""The small language that CPU kernels are written in: Numba, with pointers and explicit vectors.

Numba's arrays know no half types, compile again for each mix of flags, and leave vectorising to
luck. Here a kernel takes typed pointers, which convert on load and store, and computes on vectors
of a fixed width that LLVM maps to whatever the machine has.
"""

from app.kernels.cpu.lang.access import (
    copy_bytes,
    in_wide_vectors,
    is_double,
    lanes_of,
    load,
    lowest,
    prefetch,
    read_ahead,
    store,
    stream,
    to_border,
    transpose_block,
)
from app.kernels.cpu.lang.elementary import (
    exp,
    exp_difference,
    log1p,
)
from app.kernels.cpu.lang.kernel import (
    Bytes,
    Indices,
    Items,
    Kernel,
    Local,
    Reals,
    Values,
    Wides,
    Words,
    compile_ahead,
    inline,
    kernel,
    kernel_in_two_widths,
    kernel_on_lines,
)
from app.kernels.cpu.lang.types import LANES
from app.kernels.cpu.lang.vectors import (
    Vec,
    any_lane,
    below,
    first_lane,
    like,
    max_across,
    mirror,
    narrow,
    select,
    sum_across,
    widen,
)
from app.kernels.cpu.lang.work import FLAG, Work, claims

__all__ = [
    "FLAG",
    "LANES",
    "Bytes",
    "Indices",
    "Items",
    "Kernel",
    "Local",
    "Reals",
    "Values",
    "Vec",
    "Wides",
    "Words",
    "Work",
    "any_lane",
    "below",
    "claims",
    "compile_ahead",
    "copy_bytes",
    "exp",
    "exp_difference",
    "first_lane",
    "in_wide_vectors",
    "inline",
    "is_double",
    "kernel",
    "kernel_in_two_widths",
    "kernel_on_lines",
    "lanes_of",
    "like",
    "load",
    "log1p",
    "lowest",
    "max_across",
    "mirror",
    "narrow",
    "prefetch",
    "read_ahead",
    "select",
    "store",
    "stream",
    "sum_across",
    "to_border",
    "transpose_block",
    "widen",
]

"""Element-wise formulas with broadcasting."""

import itertools
from collections.abc import Sequence

import numpy as np

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.formulas import MOST_OPERANDS, Formula, Function, joined_axes
from app.tensors import name_of

# As in elementwise.cu.
_RANK = 3


def evaluate(gpu: Gpu, formula: Formula, operands: Sequence[OnGpu], out: OnGpu) -> None:
    if out.size == 0:
        return
    axes = joined_axes(out.shape, *(operand.shape for operand in operands))
    first = (*axes, *[(1, 0, 0, 0)] * _RANK)[:_RANK]
    more = gpu.upload(np.array(axes[_RANK:], np.int64)) if len(axes) > _RANK else None
    a, b, c = (*operands, None, None)[:MOST_OPERANDS]
    c, condition = (None, c) if formula.function is Function.WHERE else (c, None)
    gpu.launch(
        modules.elementwise(name_of(out.dtype)), "evaluate", out.size, formula.function,
        np.float64(formula.factor).view(np.int64), formula.key, formula.whole_number,
        out, a, b, c, condition, out.size, *itertools.chain(*first), more,
    )  # fmt: skip

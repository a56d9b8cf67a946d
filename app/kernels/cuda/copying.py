"""Copies that convert, broadcast or transpose."""

import itertools
from typing import NamedTuple

import numpy as np

from app.kernels.cuda import modules
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.modules import BLOCK
from app.tensors import name_of, pieces

# As in convert.cu and move.cu.
_RANK, _TILE = 4, 32


class _Axis(NamedTuple):
    size: int
    source_step: int
    target_step: int


def _axes(source: OnGpu, target: OnGpu) -> list[_Axis]:
    """The target's fastest first, with neighbours joined where both arrays allow it."""
    steps = ([stride // a.itemsize for stride in a.strides] for a in (source, target))
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, target.shape, *steps), key=lambda axis: axis.target_step):
        if axes and axis[1:] == tuple(axes[-1].size * step for step in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    return axes


def copy(gpu: Gpu, source: OnGpu, target: OnGpu) -> None:
    if target.size == 0:
        return
    source = source.broadcast_to(target.shape)
    axes, single = _axes(source, target), _Axis(1, 0, 0)
    same = source.dtype == target.dtype
    along_source = [axis for axis in axes[1:] if axis.source_step == 1]
    if same and axes in ([], [_Axis(target.size, 1, 1)]):
        gpu.copy_bytes(source, target)
    elif same and along_source and len(axes) <= 3 and axes[0].target_step == 1:
        columns, rows = axes[0], along_source[0]
        planes = next((axis for axis in axes[1:] if axis != rows), single)
        tiles = planes.size * pieces(rows.size, _TILE) * pieces(columns.size, _TILE)
        gpu.launch(
            modules.move(target.itemsize), "transpose", tiles * BLOCK, source, target,
            columns.size, columns.source_step, rows.size, rows.target_step, *planes,
        )  # fmt: skip
    else:
        module = modules.convert(name_of(source.dtype), name_of(target.dtype))
        shared = (source, target, target.size)
        if len(axes) <= _RANK:
            layout = itertools.chain(*axes, *[single] * (_RANK - len(axes)))
            gpu.launch(module, "convert", target.size, *shared, *layout)
        else:
            table = gpu.upload(np.array(axes, np.int64))
            gpu.launch(module, "convert_by_table", target.size, *shared, table, len(axes))

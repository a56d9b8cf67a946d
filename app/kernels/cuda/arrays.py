"""Arrays in GPU memory. Unlike CuPy's, they take every dtype of ours, and can arrive late."""

import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from app.tensors import Array, DType, Shape

_serials = itertools.count()
_CONTIGUOUS = SimpleNamespace(c_contiguous=True)


class Block:
    """One allocation."""

    __slots__ = ("__weakref__", "address", "last_use", "memory", "serial", "unsent")

    def __init__(self, memory: Any) -> None:
        self.memory, self.address = memory, int(memory.ptr)
        # Unlike an address, it is never used again.
        self.serial = next(_serials)
        # Data that is still on the host, and is sent when the block is first used.
        self.unsent: Array | None = None
        # If set, the point in the compute stream after its last use. A copy waits only for that.
        self.last_use: Any = None


class DeviceArray:
    """The views and attributes of a NumPy array that ops use.

    NumPy works out any view but a reshape, on a stand-in whose memory is never touched.
    """

    __slots__ = ("_strides", "address", "block", "dtype", "shape", "size")

    def __init__(
        self, block: Block, shape: Shape, dtype: DType, address: int | None = None,
        strides: Shape | None = None,
    ) -> None:  # fmt: skip
        """Without `strides` it is C-contiguous."""
        self.block, self.shape, self.dtype, self._strides = block, shape, dtype, strides
        self.address, self.size = block.address if address is None else address, math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return self._strides or tuple(
            math.prod(self.shape[axis + 1 :], start=self.itemsize) for axis in range(self.ndim)
        )

    @property
    def flags(self) -> Any:
        return _CONTIGUOUS if self._strides is None else self._stand_in().flags

    def _stand_in(self) -> Array:
        return as_strided(np.empty(1, self.dtype), self.shape, self.strides)

    def _view(self, change: Callable[[Array], Array]) -> "DeviceArray":
        view = change(whole := self._stand_in())
        address = self.address + view.ctypes.data - whole.ctypes.data
        strides = None if view.flags.c_contiguous else view.strides
        return DeviceArray(self.block, view.shape, self.dtype, address, strides)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "DeviceArray":
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            raise TypeError("a device array takes only indices that give a view")
        if key is None and self._strides is None:
            return self.reshape(1, *self.shape)
        # The ellipsis keeps NumPy from reading a single element.
        return self._view(lambda x: x[parts if ... in parts else (*parts, ...)])

    def reshape(self, *sizes: Any) -> "DeviceArray":
        shape = tuple(sizes[0]) if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes
        if self._strides is None and -1 not in shape and math.prod(shape) == self.size:
            return DeviceArray(self.block, shape, self.dtype, self.address)
        return self._view(lambda x: x.reshape(shape, copy=False))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._view(lambda x: x.transpose(*axes))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def broadcast_to(self, shape: Shape) -> "DeviceArray":
        return self if shape == self.shape else self._view(lambda x: np.broadcast_to(x, shape))

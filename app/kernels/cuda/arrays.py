"""Arrays in GPU memory. Unlike CuPy's, they take every dtype of ours, and can arrive late."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from app.tensors import Array, DType, Shape


@dataclass(eq=False)
class Block:
    """One allocation."""

    memory: Any
    # Data that is still on the host, and is sent when the block is first used.
    unsent: Array | None = None
    # If set, the point in the compute stream after the block's last use. A copy waits only for it.
    last_use: Any = None


class DeviceArray:
    """The views and attributes of a NumPy array that ops use.

    NumPy works out each view, on a stand-in of the same layout whose memory is never touched.
    """

    def __init__(self, block: Block, layout: Array, origin: int) -> None:
        self.block = block
        self._layout = layout
        self._origin = origin

    @classmethod
    def over(cls, block: Block, shape: Shape, dtype: DType) -> "DeviceArray":
        anchor = np.empty(1, np.uint8)
        space = as_strided(anchor, (int(np.prod(shape)) * dtype.itemsize,), (1,))
        layout = space.view(dtype).reshape(shape)
        return cls(block, layout, layout.ctypes.data)

    def _view(self, layout: Array) -> "DeviceArray":
        return DeviceArray(self.block, layout, self._origin)

    @property
    def address(self) -> int:
        return int(self.block.memory.ptr + self._layout.ctypes.data - self._origin)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self._layout, name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, key: Any) -> "DeviceArray":
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            raise TypeError("a device array takes only indices that give a view")
        # The ellipsis keeps NumPy from reading a single element.
        return self._view(self._layout[parts if ... in parts else (*parts, ...)])

    def reshape(self, *shape: Any) -> "DeviceArray":
        return self._view(self._layout.reshape(*shape, copy=False))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return self._view(self._layout.transpose(*axes))

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def broadcast_to(self, shape: Shape) -> "DeviceArray":
        return self._view(np.broadcast_to(self._layout, shape))

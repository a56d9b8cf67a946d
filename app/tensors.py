"""The dtypes that gradwire knows, and a tensor's description without its data."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
BOOL = "bool"
STRING, TIMESTAMP = "string", "timestamp"
# These serve only as ids.
LABELS = (STRING, TIMESTAMP)

BOOLEAN = np.dtype(np.bool_)
UINT64 = np.dtype(np.uint64)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

# Half of NumPy's limit, so that an op can join the axes of two tensors.
MAX_RANK = 32


def stem_of(name: str) -> str | None:
    """`x`, of a numbered name such as `x.12`."""
    found = re.fullmatch(r"(.+)\.(0|[1-9][0-9]*)", name)
    return found[1] if found else None


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        # Imported late: the kernels also run on machines that lack ml_dtypes.
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)


@lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    return STRING if dtype.kind in "SU" else TIMESTAMP if dtype.kind == "M" else dtype.name


@lru_cache(maxsize=256)
def spelled(dtype: DType) -> str:
    """What `dtype_named` turns back into this very dtype, with the length of its strings."""
    return dtype.str if dtype.kind in "SU" else dtype.name


def is_float(dtype: DType) -> bool:
    return name_of(dtype) in FLOATS


def at_least_float32(dtype: DType) -> DType:
    return FLOAT32 if name_of(dtype) in HALVES else dtype


def span_of(shape: Iterable[int]) -> int:
    """The product of the sizes that are not 0. NumPy bounds it even for an empty array."""
    return math.prod(size or 1 for size in shape)


def pieces(total: int, size: int) -> int:
    """How many pieces of this size it takes to cover `total`."""
    return -(-total // size)


class TensorSpec(NamedTuple):
    """A dtype and a shape. The data decides the sizes at `open_axes`, which are given as 0."""

    dtype: DType
    shape: Shape
    open_axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Array) -> "TensorSpec":
        return cls(array.dtype, array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """The shape, with None for a size that the data decides."""
        return tuple(None if i in self.open_axes else size for i, size in enumerate(self.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        """NumPy takes several times as long to pickle a dtype."""
        return _spec_named, (spelled(self.dtype), self.shape, self.open_axes)

    def as_json(self) -> list[Any]:
        return [spelled(self.dtype), list(self.shape)]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "TensorSpec":
        return cls(dtype_named(stored[0]), tuple(stored[1]))

    def closed(self, open_size: int) -> "TensorSpec":
        if not self.open_axes:
            return self
        return TensorSpec(self.dtype, tuple(open_size if n is None else n for n in self.sizes))


@lru_cache(maxsize=256)
def _spec_named(dtype: str, shape: Shape, open_axes: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(dtype_named(dtype), shape, open_axes)

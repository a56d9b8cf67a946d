"""From what users have to NumPy arrays."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gradwire._columns import converted
from gradwire._errors import InvalidRequest
from gradwire._sparse import is_sparse

Array = NDArray[Any]

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_SPELLINGS: dict[str, Any] = {"bfloat16": BFLOAT16, "string": str, "timestamp": np.datetime64}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def dtype_named(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_SPELLINGS.get(name, name))
    return dtype


def integer_dtype(name: str, least: int, most: int) -> np.dtype[Any]:
    """One that holds both exactly. NumPy would promote int64 and uint64 to float64."""
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    detail = f"no integer dtype holds both {least} and {most} in {name}; write them as floats"
    raise InvalidRequest(detail, "invalid_value", None, name)


def _holds_only_integers(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(map(_holds_only_integers, value))
    return isinstance(value, int) or np.asarray(value).dtype.kind in "biu"


def as_array(name: str, value: Any) -> Array:
    """A view, wherever the value allows one."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value
    torch = sys.modules.get("torch")
    is_torchs = torch is not None and isinstance(value, torch.Tensor)
    if type(value) is not np.ndarray:
        if is_sparse(value):
            detail = f"{name} is a sparse matrix, but must be dense here; "
            detail += "gradwire.coo(matrix) gives its indices, values and shape"
            raise InvalidRequest(detail, "invalid_dtype", None, name)
        value = value if is_torchs else converted(name, value)
    if torch is not None and is_torchs:
        if value.dtype == torch.bfloat16:
            return as_array(name, value.detach().view(torch.int16)).view(BFLOAT16)
        return as_array(name, value.numpy(force=True))
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        detail = f"{name} has masked values, and the mask cannot be sent: use {name}.filled(value)"
        raise InvalidRequest(detail, "invalid_value", None, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidRequest(f"{name} is no array: {error}", "invalid_shape", None, name) from None
    listed = isinstance(value, list | tuple | range) and array.size
    if listed and array.dtype.kind in "fO" and _holds_only_integers(value):
        exact = [int(item) for item in np.array(value, object).flat]
        return np.array(exact, integer_dtype(name, min(exact), max(exact))).reshape(array.shape)
    if listed and array.dtype.kind in "SU":
        # NumPy would spell a NaN "nan" and a 1 "1", and so merge ids that differ.
        for item in np.array(value, object).flat:
            if not isinstance(item, str | bytes):
                raise InvalidRequest(
                    f"{name} has {item!r} among strings", "invalid_dtype", None, name
                )
    if array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat):
        return np.array(array.tolist(), str).reshape(array.shape)
    if array.dtype == np.dtype("V2"):
        # As NumPy loads a bfloat16 that it saved.
        return array.view(BFLOAT16)
    if array.dtype.kind in "SUM" or (
        (array.dtype.kind in "biu" or is_float(array.dtype)) and array.itemsize <= 8
    ):
        return array
    what = type(value).__name__ if array.dtype.kind == "O" and not array.ndim else array.dtype
    detail = f"{name} is {what}, but must hold floats, integers, booleans, strings or datetime64"
    raise InvalidRequest(detail, "invalid_dtype", None, name)

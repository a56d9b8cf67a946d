"""From what users have to NumPy arrays."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gradwire._errors import InvalidRequest

Array = NDArray[Any]

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def dtype_named(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(str if name == "string" else name)


def as_array(name: str, value: Any) -> Array:
    """A view, wherever the value allows one."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return as_array(name, value.detach().view(torch.int16)).view(BFLOAT16)
        value = value.numpy(force=True)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        detail = f"{name} has masked values, and the mask cannot be sent: use {name}.filled(value)"
        raise InvalidRequest(detail, "invalid_value", None, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidRequest(f"{name} is no array: {error}", "invalid_shape", None, name) from None
    if array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat):
        return np.array(array.tolist(), str).reshape(array.shape)
    if array.dtype == np.dtype("V2"):
        # As NumPy loads a bfloat16 that it saved.
        return array.view(BFLOAT16)
    if array.dtype.kind in "SU" or (
        (array.dtype.kind in "biu" or is_float(array.dtype)) and array.itemsize <= 8
    ):
        return array
    what = type(value).__name__ if array.dtype.kind == "O" and not array.ndim else array.dtype
    detail = f"{name} is {what}, but must hold floats, integers, booleans or strings"
    raise InvalidRequest(detail, "invalid_dtype", None, name)

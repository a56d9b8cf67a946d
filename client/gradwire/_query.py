"""Python values as query parameters."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np


def dtype_name(dtype: Any) -> str:
    """Of a name, of a code such as "f2", or of a dtype of NumPy's, JAX's or PyTorch's."""
    # Words stay as they are: "float" has 64 bits in NumPy, and 32 in PyTorch.
    if isinstance(dtype, str) and re.fullmatch(r"[<>=|]?[A-Za-z?]\d?", dtype):
        with suppress(TypeError):
            dtype = np.dtype(dtype)
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


def plain(value: Any) -> Any:
    """A parameter in the types of JSON."""
    if isinstance(value, type | np.dtype) or type(value).__name__ == "dtype":
        return dtype_name(value)
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, Mapping):
        return ",".join([f"{name}:{other}" for name, other in value.items()])
    return str(value)


def query_of(**params: Any) -> dict[str, str]:
    """None stands for a parameter that is not given."""
    return {name: _text(plain(value)) for name, value in params.items() if value is not None}


def with_paired_axes(op: str, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """NumPy's `tensordot(a, b, (axes_a, axes_b))`, in the server's parameters."""
    axes = params.get("axes")
    if op not in ("tensordot", "tensormmul") or not isinstance(axes, list | tuple):
        return params
    if len(axes) != 2 or params.get("axes_a") is not None or params.get("axes_b") is not None:
        raise TypeError("axes is a number or the pair (axes_a, axes_b), and stands for both")
    return {**params, "axes": None, "axes_a": axes[0], "axes_b": axes[1]}

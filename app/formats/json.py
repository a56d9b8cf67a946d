"""JSON: nested lists of numbers, or {"dtype", "shape", "data"}."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import orjson

from app.errors import Code, Problem, excerpt
from app.formats.common import Selection, check_shape, damaged, ends_in_a_zero_byte
from app.memory import Memory
from app.tensors import (
    BOOL,
    FLOAT64,
    INT64,
    MAX_RANK,
    NUMBERS,
    Array,
    DType,
    Shape,
    at_least_float32,
    dtype_named,
    is_float,
    name_of,
    span_of,
)

_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_CONTAINERS: dict[type, str] = {list: "a list", tuple: "an object"}
_TYPED_FIELDS = ("dtype", "shape", "data")
# What Python's objects and the text itself cost while a value is read or written.
_BYTES_A_VALUE = 100
_STEP = 1 << 22


def document_of(body: memoryview, memory: Memory) -> Any:
    needed = 2 * len(body)
    for start in range(0, len(body), _STEP):
        needed += _BYTES_A_VALUE * sum(map(bytes(body[start : start + _STEP]).count, b",[{"))
        memory.require(needed, what="the JSON body")
    try:
        # Objects come as tuples of pairs, so that a repeated name shows.
        return json.loads(bytes(body), object_pairs_hook=tuple)
    except RecursionError:
        raise damaged(
            f"the JSON is nested too deeply; a tensor has at most {MAX_RANK} axes"
        ) from None
    except ValueError as error:
        raise damaged(f"the body is not valid JSON: {error}") from None


def read(body: memoryview, selection: Selection, memory: Memory) -> dict[str, Array]:
    document = document_of(body, memory)
    if type(document) is not tuple:
        example = next(iter(selection.positional), "x")
        detail = f'the JSON must be an object of named tensors, as in {{"{example}": [1, 2]}}'
        raise Problem(Code.INVALID_VALUE, detail)
    places = selection.choose([member for member, _ in document])
    return {
        name: _tensor(name, document[place][1], selection.is_integral(name), memory)
        for name, place in places.items()
    }


def _tensor(name: str, value: Any, integral: bool, memory: Memory) -> Array:
    dtype, claimed = None, None
    if type(value) is tuple:
        dtype, claimed, value = _typed_fields(name, value)
    return tensor_of(name, value, dtype, claimed, memory, integral)


def items_of(name: str, value: Any, claimed: Shape | None) -> tuple[Shape, list[Any]]:
    shape, items = _flattened(name, value)
    if claimed is not None:
        if math.prod(claimed) != len(items):
            detail = f"{name} has the shape {claimed}, but its data holds {len(items)} values"
            raise Problem(Code.INVALID_SHAPE, detail, name)
        shape = claimed
    return shape, items


def tensor_of(
    name: str,
    value: Any,
    dtype: DType | None,
    claimed: Shape | None,
    memory: Memory,
    integral: bool = False,
) -> Array:
    memory.stop_if_cancelled()
    shape, items = items_of(name, value, claimed)
    kinds = set(map(type, items))
    memory.stop_if_cancelled()
    if dtype is None:
        dtype = _natural_dtype(items, kinds, integral, bare=not shape)
    check_shape(name, shape, dtype)
    tensor = memory.empty(shape, dtype, name)
    tensor.reshape(-1)[:] = _converted(name, items, kinds, shape, dtype)
    return tensor


def _typed_fields(
    name: str, pairs: tuple[tuple[str, Any], ...]
) -> tuple[DType | None, Shape | None, Any]:
    fields = dict(pairs)
    if "data" not in fields or len(fields) < len(pairs) or not set(fields) <= set(_TYPED_FIELDS):
        found = excerpt([key for key, _ in pairs])
        detail = f"{name} is an object with {found}; it needs data, and may have dtype and shape"
        raise Problem(Code.INVALID_VALUE, detail, name)
    dtype, shape = fields.get("dtype"), fields.get("shape")
    if dtype not in (None, *NUMBERS, BOOL):
        detail = f"the dtype of {name} is not one of {', '.join((*NUMBERS, BOOL))}"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    if shape is not None:
        if type(shape) is not list or not all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
            raise Problem(Code.INVALID_SHAPE, f"the shape of {name} must be a list of sizes", name)
        shape = tuple(shape)
        check_shape(name, shape, FLOAT64)
    return None if dtype is None else dtype_named(dtype), shape, fields["data"]


def _place(name: str, position: int, shape: Shape) -> str:
    return name + "".join(f"[{i}]" for i in np.unravel_index(position, shape))


def _flattened(name: str, value: Any) -> tuple[Shape, list[Any]]:
    shape: Shape = ()
    items = [value]
    while items and type(items[0]) is list:
        if len(shape) == MAX_RANK:
            raise Problem(Code.INVALID_SHAPE, f"{name} has more than {MAX_RANK} dimensions", name)
        size = len(items[0])
        for position, item in enumerate(items):
            if type(item) is not list or len(item) != size:
                found = f"has {len(item)} values" if type(item) is list else "is not a list"
                detail = f"{_place(name, position, shape)} {found}, but the first row has {size}"
                raise Problem(Code.INVALID_SHAPE, detail, name)
        shape, items = (*shape, size), list(chain.from_iterable(items))
    return shape, items


def _natural_dtype(items: list[Any], kinds: set[type], integral: bool, bare: bool) -> DType:
    if kinds == {bool}:
        return np.dtype(bool)
    if integral and kinds == {str}:
        return np.dtype((str, max(1, *map(len, items))))
    # A bare number will take the call's dtype, so it must not lose digits on the way.
    exact = integral or (bare and kinds == {int} and 1 << 53 < abs(items[0]) < 1 << 64)
    if not exact:
        return FLOAT64
    return np.dtype(np.uint64) if kinds == {int} and max(items) >= 1 << 63 else INT64


def _converted(name: str, items: list[Any], kinds: set[type], shape: Shape, dtype: DType) -> Any:
    floats = is_float(dtype)
    allowed: set[type] = {int, float} if floats else {{"b": bool, "U": str}.get(dtype.kind, int)}
    if dtype.kind == "U" and kinds == {str} and any(item.endswith("\0") for item in items):
        raise ends_in_a_zero_byte(name)
    if floats and str in kinds:
        items = [_SPECIAL.get(item, item) if type(item) is str else item for item in items]
        kinds = set(map(type, items))

    def as_array(values: list[Any]) -> Array | None:
        try:
            if dtype.kind == "U":
                "".join(values).encode()
            exact = np.array(values, FLOAT64 if floats else dtype)
        except (OverflowError, UnicodeEncodeError):
            return None
        if not floats:
            return exact
        with np.errstate(over="ignore"):
            rounded = exact.astype(dtype)
        return None if (np.isinf(rounded) & np.isfinite(exact)).any() else rounded

    array = as_array(items) if kinds <= allowed else None
    if array is not None:
        return array
    position, item = next(
        (position, item)
        for position, item in enumerate(items)
        if type(item) not in allowed or as_array([item]) is None
    )
    found = _CONTAINERS.get(type(item)) or json.dumps(item)[:40]
    detail = f"{_place(name, position, shape)} is {found}, which is no {name_of(dtype)} value"
    raise Problem(Code.INVALID_VALUE, detail, name)


def require_room(arrays: Iterable[Array], memory: Memory) -> None:
    cells = sum(span_of(array.shape) * max(array.itemsize // 16, 1) for array in arrays)
    memory.require(cells * _BYTES_A_VALUE, what="the JSON reply")


def write(tensors: Mapping[str, Array], memory: Memory) -> bytes:
    require_room(tensors.values(), memory)
    members = (orjson.dumps(name) + b":" + text_of(array) for name, array in tensors.items())
    return b"{" + b",".join(members) + b"}\n"


def text_of(array: Array) -> bytes:
    if array.dtype.kind == "S":
        array = np.strings.decode(array, errors="replace")
    if array.dtype.kind == "M":
        array = np.asarray(np.datetime_as_string(array))
    if array.size == 0 or array.dtype.kind == "U":
        return orjson.dumps(array.tolist())
    if array.dtype.kind == "b":
        array = np.asarray(array.view(np.uint8) != 0)
    values = np.asarray(array, at_least_float32(array.dtype), order="C")
    text = orjson.dumps(values if values.ndim else values[()], option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes null for each value that is not finite, in order.
    specials = values[~np.isfinite(values)].tolist()
    if not specials:
        return text
    names = [b'"NaN"' if v != v else b'"Infinity"' if v > 0 else b'"-Infinity"' for v in specials]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))

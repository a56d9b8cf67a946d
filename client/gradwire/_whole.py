"""A traced function's defaults, captured tensors and nests, as members of its stored program."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradwire._arrays import Array, as_array, dtype_named, is_float
from gradwire._errors import Error, InvalidRequest, NotFound
from gradwire._nesting import Layout
from gradwire._query import plain, query_of
from gradwire._signature import Signature
from gradwire._tensors import Tensor, list_tensors, name_for
from gradwire._transport import Request, Transport, read_json
from gradwire._wire import encoded

# Of all the arrays that are written into one program. The others become stored tensors.
_MOST_ELEMENTS = 1 << 14
_CONSTANT = re.compile(r"(^|/)constants\.[0-9a-f]{12}\.[0-9a-f]{24}$")


def with_own_constants(signature: Signature) -> Signature:
    """Those of a program that it has called go when that one is replaced, so they are copied."""
    tensors = {
        name: each.numpy() if isinstance(each, Tensor) and _CONSTANT.search(each.name) else each
        for name, each in signature.default_tensors.items()
    }
    return replace(signature, default_tensors=tensors)


def members_of(
    signature: Signature, transport: Transport
) -> tuple[dict[str, Any], dict[str, Array]]:
    """With the arrays that are too large for them, by input. A digest stands in for each."""
    defaults: dict[str, Any] = {}
    arrays, large, room = {}, {}, _MOST_ELEMENTS
    for name, value in signature.default_tensors.items():
        if isinstance(value, Tensor):
            defaults[name] = {"tensor": name_for(transport, value)}
        else:
            # A default that is no array is a fault only in a call that leaves it in place.
            with suppress(InvalidRequest):
                arrays[name] = as_array(name, value)
    for name, array in sorted(arrays.items(), key=lambda pair: pair[1].size):
        numeric = is_float(array.dtype) or array.dtype.kind in "biu"
        if numeric and (room := room - array.size) >= 0:
            defaults[name] = _written(array)
        else:
            defaults[name], large[name] = {"tensor": _digest(array)}, array
    for name, value in signature.default_variables.items():
        if value is not None and name not in signature.unused_variables:
            defaults[f"${name}"] = json.loads(json.dumps(plain(value), default=str))
    python = {
        "inputs": _written_layout(dict(signature.inputs)),
        "results": _written_layout(signature.results),
        "unused": sorted(signature.unused_variables),
    }
    if signature.untraced:
        python["untraced"] = signature.untraced
    return {"defaults": defaults, "python": python}, large


def signature_of(name: str, source: Mapping[str, Any], transport: Transport) -> Signature:
    """The inverse of `members_of`, for a program that may be another user's, or never traced."""
    owner, tensors, variables = name.rpartition("/")[0], dict[str, Any](), {}
    for key, default in source.get("defaults", {}).items():
        if key.startswith("$"):
            variables[key[1:]] = default
        elif isinstance(default, dict) and "tensor" in default:
            # The author's own names must not mean the caller's tensors.
            path = default["tensor"]
            tensors[key] = Tensor(
                transport, f"{owner}/{path}" if owner and "/" not in path else path
            )
        elif isinstance(default, dict) and default.keys() == {"dtype", "shape", "data"}:
            tensors[key] = _read(default)
    if (python := source.get("python")) is None:
        flat = Signature.of_program(name, source)
        return Signature(name, flat.inputs, flat.results, tensors, variables)
    inputs, results = _read_layout(python["inputs"]), _read_layout(python["results"])
    unused, untraced = frozenset(python["unused"]), python.get("untraced", {})
    return Signature(name, inputs, results, tensors, variables, unused, untraced)


@contextmanager
def constants_stored(
    transport: Transport, program: str, large: Mapping[str, Array], defaults: dict[str, Any],
    share: bool,
) -> Iterator[None]:  # fmt: skip
    """Around the storing of a program. Completes the names in `defaults`.

    A program that is being replaced has its own constants until the new one stands.
    """
    prefix = _prefix(program)
    earlier = {each.name: each.shared for each in list_tensors(transport, prefix=prefix)}
    arrays = {}
    for name, array in large.items():
        arrays[stored := prefix + defaults[name]["tensor"]] = array
        defaults[name] = {"tensor": stored}
    if missing := {name: array for name, array in arrays.items() if earlier.get(name) != share}:
        request = Request("POST", "/v1/tensors", query_of(share=share), encoded(missing))
        transport.send(request, read_json)
    unused = earlier.keys() - arrays.keys()
    try:
        yield
    except Error as error:
        # With no status, the program may have been stored all the same.
        unused = arrays.keys() - earlier.keys() if error.status else set()
        raise
    except BaseException:
        unused = set()
        raise
    finally:
        for name in unused:
            with suppress(NotFound):
                Tensor(transport, name).delete()


def delete_constants(transport: Transport, program: str, source: Mapping[str, Any]) -> None:
    prefix = _prefix(program.rpartition("/")[2])
    if prefix in json.dumps(source.get("defaults")):
        transport.json("DELETE", "/v1/tensors", prefix=prefix)


def _prefix(program: str) -> str:
    return f"constants.{hashlib.sha256(program.encode()).hexdigest()[:12]}."


def _digest(array: Array) -> str:
    digest = hashlib.sha256()
    for piece in encoded({"x": array}).pieces():
        digest.update(piece)
    return digest.hexdigest()[:24]


def _written(array: Array) -> dict[str, Any]:
    data = (array.astype(np.float64) if is_float(array.dtype) else array).ravel().tolist()
    data = [each if math.isfinite(each) else json.dumps(each) for each in data]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def _read(written: Mapping[str, Any]) -> Array:
    dtype = dtype_named(written["dtype"])
    array = np.array(written["data"], np.float64 if is_float(dtype) else dtype)
    return array.astype(dtype).reshape(written["shape"])


def _written_layout(layout: Layout) -> Any:
    """A dict has its keys apart, as JSON would turn those that are numbers into strings."""
    if isinstance(layout, dict):
        keys = [key if isinstance(key, int) else str(key) for key in map(plain, layout)]
        return {"keys": keys, "values": [*map(_written_layout, layout.values())]}
    return layout if isinstance(layout, str) else [*map(_written_layout, layout)]


def _read_layout(written: Any) -> Layout:
    if isinstance(written, dict):
        return dict(zip(written["keys"], map(_read_layout, written["values"]), strict=True))
    return written if isinstance(written, str) else tuple(map(_read_layout, written))

"""A request's JSON: what it asks for, and what it says of each tensor."""

import math
from typing import Any, NamedTuple

from app.errors import Code, Problem, excerpt, in_units
from app.formats import json
from app.formats.common import Selection, check_shape, damaged
from app.formats.inference.datatypes import BYTES, DATATYPES
from app.memory import Memory
from app.tensors import FLOAT64, STRING, DType, Shape, dtype_named

LENGTH_HEADER = "Inference-Header-Content-Length"
# These bound what a worker hands back to the front process.
LONGEST_ENVELOPE = 1 << 16
MOST_INPUTS = 1 << 16
_LONGEST_NAME = 256

_DTYPES = {code: dtype_named(name) for name, code in DATATYPES.items() if name != STRING}
_KINDS: dict[type, str] = {
    tuple: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "an integer",
}
_NOT_OFFERED = {
    "shared_memory_region": "shared memory is not offered: send the data in the request, or "
    "leave it on the server with the parameters use and keep",
    "classification": "classification is not offered: ask for the tensor itself",
}
# MLServer's codecs give an array with no name this one, which stands for the first input.
_UNNAMED = "input-1"
# In these content types of MLServer's, the shape [n, 1] stands for a column of n values.
_COLUMNS = ("pd", "str")


class Envelope(NamedTuple):
    """All of a request but its tensors."""

    id: str
    # As a query would spell them.
    parameters: dict[str, str]
    # Each requested output, and whether it is to be binary. Empty: all of them.
    outputs: dict[str, bool]
    binary_by_default: bool


class Entry(NamedTuple):
    # None for strings, whose width the data decides.
    dtype: DType | None
    shape: Shape
    # Where its bytes lie in the body. If None, it has JSON `data`.
    place: slice | None
    data: list[Any]


class Header(NamedTuple):
    envelope: Envelope
    inputs: dict[str, Entry]


class _Object:
    """A JSON object whose members must be of given kinds. `what` names it in messages."""

    def __init__(self, value: Any, what: str, field: str | None = None) -> None:
        self.what, self.field = what, field
        if type(value) is not tuple:
            raise self.refusal(f"{what} must be a JSON object")
        self.members: dict[str, Any] = dict(value)
        if len(self.members) < len(value):
            raise self.refusal(f"{what} has a member twice")

    def refusal(self, detail: str) -> Problem:
        return Problem(Code.INVALID_VALUE, detail, self.field)

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        value = self.members.get(key)
        if value is None and default is not ...:
            return default
        if type(value) is not kind:
            raise self.refusal(f"{self.what} needs {key} to be {_KINDS[kind]}")
        return value

    def parameters(self) -> "_Object":
        return _Object(self.get("parameters", tuple, ()), self.what, self.field)


def read_header(body: memoryview, length: int, selection: Selection, memory: Memory) -> Header:
    if not body:
        raise damaged('the body is empty, but a request is JSON, as in {"inputs": [...]}')
    if not 0 < length <= len(body):
        raise damaged(
            f"{LENGTH_HEADER} is {length}, but must be the length of the JSON "
            f"at the start of the body, which has {len(body)} bytes"
        )
    try:
        document = json.document_of(body[:length], memory)
    except Problem as refusal:
        if refusal.code is not Code.DAMAGED_BODY:
            raise
        hint = f"where binary tensors follow it, {LENGTH_HEADER} must be its exact length"
        raise damaged(f"{refusal}; {hint}") from None
    request = _Object(document, "the request")
    envelope, listed = _envelope(request), request.get("inputs", list)
    if len(listed) > MOST_INPUTS:
        detail = f"the request has {len(listed)} inputs, but the limit is {MOST_INPUTS}"
        raise Problem(Code.BATCH_TOO_LARGE, detail)
    tensors = [_tensor(each, "input") for each in listed]
    names = [str(each.field) for each in tensors]
    unnamed = names == [_UNNAMED] and _UNNAMED not in (selection.known or ())
    places = selection.choose(["arr_0"] if unnamed else names)

    inputs, end, last = {}, length, "the JSON"
    for name, place in places.items():
        entry = inputs[name] = _entry(name, tensors[place], end, envelope)
        if entry.place is not None:
            end, last = entry.place.stop, name
        if end > len(body):
            raise damaged(f"the body ends {end - len(body)} bytes before {name} does", name)
    if end < len(body):
        raise damaged(f"{len(body) - end} bytes after {last} belong to no binary_data_size")
    return Header(envelope, inputs)


def _tensor(value: Any, kind: str) -> _Object:
    """Its `field` is its name."""
    name = _Object(value, f"each {kind}").get("name", str)
    if not 0 < len(name) <= _LONGEST_NAME or "," in name:
        raise Problem(Code.UNKNOWN_TENSOR, f"there is no {kind} {excerpt(name)}", name[:80])
    tensor = _Object(value, f"the {kind} {name}", name)
    for key in tensor.parameters().members:
        if key in _NOT_OFFERED:
            raise Problem(Code.INVALID_PARAMETER, f"{tensor.what}: {_NOT_OFFERED[key]}", name)
    return tensor


def _envelope(request: _Object) -> Envelope:
    given = request.parameters()
    binary = given.get("binary_data_output", bool, False)
    # MLServer's clients send null for what is not set, and may send headers as an object.
    parameters = {
        name: _spelled(name, value)
        for name, value in given.members.items()
        if not (name in ("content_type", "headers") and (value is None or type(value) is tuple))
    }
    outputs: dict[str, bool] = {}
    for each in request.get("outputs", list, []):
        output = _tensor(each, "output")
        outputs[str(output.field)] = output.parameters().get("binary_data", bool, binary)
    request_id = request.get("id", str, "")
    text = ",".join([request_id, *parameters, *parameters.values(), *outputs])
    if len(text) > LONGEST_ENVELOPE:
        detail = f"id, parameters and outputs are over the limit of {in_units(LONGEST_ENVELOPE)}"
        raise Problem(Code.BODY_TOO_LARGE, detail)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise damaged("id, parameters or outputs hold text that is not valid Unicode") from None
    return Envelope(request_id, parameters, outputs, binary)


def _spelled(name: str, value: Any) -> str:
    if type(value) not in (bool, int, float, str):
        detail = (
            f"the parameter {excerpt(name)} must be a number, a boolean or a string; "
            'a list is written as "1,2"'
        )
        raise Problem(Code.INVALID_PARAMETER, detail, name[:80])
    return str(value).lower() if type(value) is bool else str(value)


def _entry(name: str, tensor: _Object, offset: int, envelope: Envelope) -> Entry:
    datatype, sizes = tensor.get("datatype", str), tensor.get("shape", list)
    if datatype not in DATATYPES.values():
        known = ", ".join(DATATYPES.values())
        detail = f"the datatype of {name} is {excerpt(datatype)}, but must be one of {known}"
        raise Problem(Code.INVALID_DTYPE, detail, name)
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise Problem(Code.INVALID_SHAPE, f"the shape of {name} must be a list of sizes", name)
    dtype, shape = None if datatype == BYTES else _DTYPES[datatype], tuple(sizes)
    check_shape(name, shape, FLOAT64)
    kinds = envelope.parameters.get("content_type"), tensor.parameters().members.get("content_type")
    if shape[1:] == (1,) and any(kind in _COLUMNS for kind in kinds):
        shape = shape[:1]

    size = tensor.parameters().get("binary_data_size", int, None)
    data = tensor.get("data", list, None)
    if (size is None) == (data is None):
        raise tensor.refusal(f"{name} needs either data or the parameter binary_data_size")
    if size is None:
        return Entry(dtype, shape, None, data)
    if not 0 <= size < 1 << 63:
        raise damaged(f"{name} claims the impossible binary_data_size {excerpt(size)}", name)
    if dtype is not None and size != (needed := math.prod(shape) * dtype.itemsize):
        raise damaged(
            f"{name} is {datatype} {sizes}, which is {needed} bytes, "
            f"but its binary_data_size is {size}",
            name,
        )
    return Entry(dtype, shape, slice(offset, offset + size), [])

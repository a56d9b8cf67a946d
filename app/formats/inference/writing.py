"""A reply: JSON that describes each output, and then the bytes of those that are binary."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from app.errors import Code, Problem
from app.formats import compression, json
from app.formats.common import Piece, bytes_of
from app.formats.inference.datatypes import BYTES, DATATYPES, joined_strings
from app.memory import Memory
from app.tensors import LABELS, Array, TensorSpec, name_of

VERSION = "1"
# Up to this many bytes of tensors are turned into text sooner than a worker could be asked to.
_LITTLE_TO_CONVERT = 1 << 10
_BYTES_A_TIME = 200


class ReplyHeader(NamedTuple):
    """All of a reply but its tensors."""

    model_name: str
    id: str
    binary: frozenset[str]
    encoding: compression.Encoding | None

    def needs_a_worker(self, specs: Mapping[str, TensorSpec]) -> bool:
        converted = sum(
            spec.nbytes
            for name, spec in specs.items()
            if name not in self.binary or name_of(spec.dtype) in LABELS
        )
        return self.encoding is not None or converted > _LITTLE_TO_CONVERT


def write(
    header: ReplyHeader, tensors: Mapping[str, Array], memory: Memory
) -> tuple[int, list[Piece]]:
    """The length of the JSON before any compression, and the body."""
    memory.require(sum(a.size for a in tensors.values() if a.dtype.kind == "M") * _BYTES_A_TIME)
    tensors = {name: _times_as_text(array) for name, array in tensors.items()}
    json.require_room(
        [array for name, array in tensors.items() if name not in header.binary and array.size],
        memory,
    )
    outputs, blocks = [], list[Piece]()
    for name, array in tensors.items():
        datatype = DATATYPES[name_of(array.dtype)]
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if name in header.binary:
            block = joined_strings(name, array, memory) if datatype == BYTES else bytes_of(array)
            blocks.append(block)
            output["parameters"] = {"binary_data_size": len(block)}
        else:
            output["data"] = orjson.Fragment(json.text_of(_flat(name, array)))
        outputs.append(output)
    text = orjson.dumps(
        {
            "model_name": header.model_name,
            "model_version": VERSION,
            "id": header.id,
            "outputs": outputs,
        }
    )
    pieces = [text, *blocks]
    if header.encoding is not None:
        pieces = compression.compressed(pieces, header.encoding, memory)
    return len(text), pieces


def _times_as_text(array: Array) -> Array:
    """The protocol has no datatype for them."""
    return np.asarray(np.datetime_as_string(array)) if array.dtype.kind == "M" else array


def _flat(name: str, array: Array) -> Array:
    flat = array.reshape(-1)
    try:
        return np.strings.decode(flat) if flat.dtype.kind == "S" else flat
    except UnicodeDecodeError:
        detail = f"{name} holds bytes that are not UTF-8 text; ask for it with binary_data"
        raise Problem(Code.INVALID_VALUE, detail, name) from None

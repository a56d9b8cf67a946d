"""Reading an Arrow table or bundle."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from app.errors import Code, Problem, shortage
from app.formats.arrow import framing
from app.formats.arrow.columns import Column, is_bundled, spec_from_schema
from app.formats.common import Selection, check_unpacked, damaged
from app.memory import Memory
from app.tensors import Array, TensorSpec

# The front process looks no further than this; a worker walks the rest.
_MESSAGES_IN_A_GLANCE = 256
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@contextmanager
def damage_reported(format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if shortage(error):
            raise
        if "Integers with more than 64 bits" in str(error):
            # PyArrow cannot open such a schema, so `columns` cannot leave the column out.
            detail = (
                f"the {format_name} body has a column of 128-bit integers, which cannot be read: "
                "cast it to Int64, or drop it"
            )
            raise Problem(Code.INVALID_DTYPE, detail) from None
        raise damaged(f"the {format_name} body is damaged: {str(error)[:200]}") from None


def _open(body: memoryview) -> Any:
    opener = pa.ipc.open_file if framing.is_file(body) else pa.ipc.open_stream
    return opener(pa.py_buffer(body), options=_OPTIONS)


def _table(body: memoryview, memory: Memory) -> Any:
    """A batch at a time, as each may have to be decompressed."""
    reader, batches = _open(body), []
    in_order = (
        map(reader.get_batch, range(reader.num_record_batches)) if framing.is_file(body) else reader
    )
    for batch in in_order:
        memory.stop_if_cancelled()
        batches.append(batch)
    return pa.Table.from_batches(batches, reader.schema)


def _pandas_index(schema: Any) -> set[str] | None:
    """The columns that hold a DataFrame's index; None if pandas did not write this."""
    try:
        columns = json.loads(schema.metadata[b"pandas"])["index_columns"]
        return {label for label in columns if type(label) is str}
    except (TypeError, KeyError, ValueError, RecursionError):
        return None


def choose(schema: Any, selection: Selection) -> tuple[dict[str, int], bool]:
    """Each tensor's column, and whether they form a bundle."""
    index = _pandas_index(schema) or set()
    # A named index is data like any other if the call asks for it by that name.
    candidates = [
        (place, label)
        for place, label in enumerate(schema.names)
        if label not in index or label in (selection.known or ()) or selection.columns is not None
    ]
    chosen = selection.choose([label for _, label in candidates])
    places = {name: candidates[place][0] for name, place in chosen.items()}
    bundled = {name: is_bundled(schema.field(place).type) for name, place in places.items()}
    if len(set(bundled.values())) > 1:
        name = min(bundled, key=bundled.__getitem__)
        detail = (
            f"{name} is a plain column, but in a bundle each must be a struct of data and shape"
        )
        raise Problem(Code.INVALID_DTYPE, detail, name)
    return places, any(bundled.values())


def glance(
    body: memoryview, selection: Selection, max_unpacked: int
) -> tuple[bool, dict[str, TensorSpec] | None]:
    """From the metadata alone: whether this is a bundle, and the specs if they all show there."""
    extent = framing.measure(body, _MESSAGES_IN_A_GLANCE)
    if extent is not None:
        check_unpacked(extent.unpacked_bytes, max_unpacked)
    with damage_reported("Arrow"):
        schema = _open(body).schema
        places, bundled = choose(schema, selection)
        rows = 0 if extent is None else extent.rows
        found = {
            name: spec_from_schema(name, schema.field(at).type, rows) for name, at in places.items()
        }
    specs = {name: spec for name, spec in found.items() if spec is not None}
    return bundled, specs if extent is not None and len(specs) == len(found) else None


def read(
    body: memoryview, selection: Selection, max_unpacked: int, memory: Memory
) -> dict[str, Array]:
    extent = framing.measure(body)
    assert extent is not None
    check_unpacked(extent.unpacked_bytes, max_unpacked)
    memory.require(extent.unpacked_bytes - len(body), what="the unpacked body")
    with damage_reported("Arrow"):
        table = _table(body, memory)
        places, bundled = choose(table.schema, selection)
        table.validate()
        columns = {place: table.column(place) for place in places.values()}
        return tensors_of(table.schema, columns, places, bundled, memory)


def tensors_of(
    schema: Any, columns: Mapping[int, Any], places: dict[str, int], bundled: bool, memory: Memory
) -> dict[str, Array]:
    """`columns` are chunked arrays, by their place in the schema."""
    from_pandas = _pandas_index(schema) is not None
    tensors = {}
    for name, place in places.items():
        memory.stop_if_cancelled()
        field, chunks = schema.field(place), columns[place]
        chunks.validate(full=True)
        column = Column(name, field.name, chunks, from_pandas, memory)
        tensors[name] = column.of_bundle(field) if bundled else column.of_table()
    return tensors

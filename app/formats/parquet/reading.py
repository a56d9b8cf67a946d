"""Reading the chosen columns of a Parquet file, once their unpacked size is known to fit."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from app.formats.arrow.columns import values_in_a_row
from app.formats.arrow.reading import choose, damage_reported, tensors_of
from app.formats.common import Selection, check_unpacked, damaged, reserve
from app.formats.parquet.framing import Chunk, Framing, footer_length
from app.memory import Memory
from app.tensors import Array

_TEXT = "BYTE_ARRAY"
# Text counts as an offset here, and its characters as the pages that hold them.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, _TEXT: 8}
# What decoding needs: for a value's two levels, and for a byte of the footer.
_LEVEL_BYTES = 8
_FOOTER_SWELLS = 100


@dataclass
class _Budget:
    """What the chosen columns unpack to, held against both limits as it grows."""

    max_unpacked: int
    memory: Memory
    nbytes: int = 0

    def add(self, nbytes: int, passing: int) -> None:
        self.nbytes += nbytes
        check_unpacked(self.nbytes, self.max_unpacked)
        self.memory.require(self.nbytes + passing, what="the unpacked body")


class _Leaf(NamedTuple):
    """One of Parquet's own columns. An Arrow column is one, or in a bundle two."""

    number: int
    description: Any
    chunks: list[Chunk]

    @property
    def is_text(self) -> bool:
        return bool(self.description.physical_type == _TEXT)

    def charge(self, least_in_a_row: int, budget: _Budget) -> None:
        """By values and not by pages, since a run of a few bytes may stand for any number."""
        width = _WIDTHS.get(self.description.physical_type) or max(self.description.length, 1)
        # Each depth of lists may have an offset for every value.
        level_bytes = _LEVEL_BYTES * (1 + self.description.max_repetition_level)
        for chunk in self.chunks:
            values = max(chunk.values, chunk.rows * least_in_a_row)
            decoded = values * width + chunk.size * self.is_text
            pages = chunk.largest_page + 2 * chunk.dictionary_entries * width
            budget.add(decoded, passing=decoded + values * level_bytes + pages)


def _open(body: memoryview, **options: Any) -> Any:
    source = pa.BufferReader(pa.py_buffer(body))
    return pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **options)


def _column(reader: Any, field: Any, leaves: list[_Leaf], memory: Memory) -> Any:
    """A row group at a time: only so is the decoder's own memory that of one."""
    numbers, chunks = [leaf.number for leaf in leaves], []
    for group in range(reader.num_row_groups):
        memory.stop_if_cancelled()
        chunks += reader.read_row_group(group, numbers, use_threads=False).column(0).chunks
    return pa.chunked_array(chunks, None if chunks else field.type)


def read(
    body: memoryview, selection: Selection, max_unpacked: int, memory: Memory
) -> tuple[bool, dict[str, Array]]:
    """Whether the file is a bundle, and its tensors."""
    memory.require(footer_length(body) * _FOOTER_SWELLS, what="the Parquet footer")
    with damage_reported("Parquet"):
        file = _open(body)
        schema, metadata = file.schema_arrow, file.metadata
        places, bundled = choose(schema, selection)
        numbers = defaultdict(list)
        for number, path in enumerate(file.reader.column_paths):
            numbers[path[0]].append(number)

        framing, budget, leaves = Framing(body), _Budget(max_unpacked, memory), {}
        for place, name in {place: name for name, place in places.items()}.items():
            field = schema.field(place)
            least = values_in_a_row(name, field.type)
            leaves[place] = [
                _Leaf(number, metadata.schema.column(number), framing.chunks(field.name, number))
                for number in numbers[field.name]
            ]
            for leaf in leaves[place]:
                leaf.charge(least, budget)

        # As a dictionary, a long text that fills many rows is not repeated.
        texts = [leaf.number for each in leaves.values() for leaf in each if leaf.is_text]
        reader = _open(body, metadata=metadata, read_dictionary=texts).reader
        columns = {at: _column(reader, schema.field(at), leaves[at], memory) for at in leaves}
        for place, column in columns.items():
            if len(column) != metadata.num_rows:
                raise damaged(
                    f"the Parquet body is damaged: it claims {metadata.num_rows} rows, "
                    f"but column {schema.field(place).name} has {len(column)}"
                )
        reserve(memory, budget.nbytes)
        return bundled, tensors_of(schema, columns, places, bundled, memory)

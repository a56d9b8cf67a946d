"""Writing a table as a Parquet file."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from app.errors import Code, Problem
from app.formats.arrow.writing import table_for_a_file
from app.memory import Memory
from app.tensors import Array

# The encoded pages, the file and its copy, and two levels for each value of a list.
_COPIES, _BYTES_A_VALUE = 3, 4


def write(tensors: Mapping[str, Array], memory: Memory) -> bytes:
    for name, array in tensors.items():
        if 0 in array.shape[1:]:
            detail = f"Parquet cannot hold the empty rows of {name}; use format=feather"
            raise Problem(Code.INVALID_PARAMETER, detail, "format")
    needed = sum(_COPIES * a.nbytes + _BYTES_A_VALUE * a.size for a in tensors.values())
    memory.require(needed, what="the Parquet reply")
    sink, table = pa.BufferOutputStream(), pa.Table.from_batches([table_for_a_file(tensors)])
    pq.write_table(table, sink, write_page_checksum=True)
    return bytes(sink.getvalue())

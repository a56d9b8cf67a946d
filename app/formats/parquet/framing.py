"""Walks the row groups and page headers of a Parquet file, without unpacking any page.

PyArrow allocates what a page's header asks for, whatever the footer says, and its own accessors
for a column chunk abort the process if the footer is damaged. So both are read here.
"""

from typing import NamedTuple

from app.errors import Code, Problem
from app.formats.common import damaged
from app.formats.parquet import thrift
from app.formats.parquet.thrift import size

MAGIC = b"PAR1"
MOST_PAGES = 1 << 20

# The footer's length and the magic.
_TAIL = 8
# Field numbers and enum values in parquet.thrift.
_FILE_GROUPS = 4
_GROUP_CHUNKS, _GROUP_ROWS = 1, 3
_CHUNK_METADATA = 3
_CHUNK_VALUES, _FIRST_DATA_PAGE, _FIRST_DICTIONARY_PAGE = 5, 9, 11
_PAGE_TYPE, _PAGE_UNPACKED_SIZE, _PAGE_PACKED_SIZE = 1, 2, 3
_DICTIONARY_PAGE = 2
# For each type of page: the field of its own header, and in that the field of its encoding.
_OWN_HEADERS = {0: (5, 2), _DICTIONARY_PAGE: (7, 2), 3: (8, 4)}
_OWN_VALUES = 1
# PyArrow allocates by counts inside such a page's packed data, which no header bounds.
_UNBOUNDED_ENCODINGS = {6: "DELTA_LENGTH_BYTE_ARRAY", 7: "DELTA_BYTE_ARRAY"}


def footer_length(body: memoryview) -> int:
    length = int.from_bytes(body[-_TAIL : -len(MAGIC)], "little")
    if body[-len(MAGIC) :] != MAGIC or len(MAGIC) + length + _TAIL > len(body):
        raise damaged("the Parquet file is cut short or damaged: it does not end with its footer")
    return length


class Chunk(NamedTuple):
    """One column of one row group. Sizes are of unpacked pages, in bytes."""

    rows: int
    values: int
    dictionary_entries: int
    size: int
    largest_page: int


class Framing:
    def __init__(self, body: memoryview) -> None:
        self._body = body
        self._pages = 0
        try:
            footer = thrift.Cursor(body[-_TAIL - footer_length(body) : -_TAIL]).struct()
            self._groups = list(footer[_FILE_GROUPS])
        except thrift.FAULTS:
            raise damaged("the Parquet body is damaged: its footer is unreadable") from None

    def chunks(self, label: str, column: int) -> list[Chunk]:
        try:
            return [self._chunk(label, group, column) for group in self._groups]
        except thrift.FAULTS:
            detail = f"the Parquet body is damaged: the pages of column {label} are unreadable"
            raise damaged(detail) from None

    def _chunk(self, label: str, group: thrift.Struct, column: int) -> Chunk:
        """As a reader goes: until the pages have given the number of values in the footer."""
        claims = group[_GROUP_CHUNKS][column][_CHUNK_METADATA]
        claimed, start = size(claims, _CHUNK_VALUES), size(claims, _FIRST_DATA_PAGE)
        if _FIRST_DICTIONARY_PAGE in claims and 0 < claims[_FIRST_DICTIONARY_PAGE] < start:
            start = claims[_FIRST_DICTIONARY_PAGE]
        cursor = thrift.Cursor(self._body, start)
        values = entries = total = largest = 0
        while values < claimed:
            self._count_page()
            header = cursor.struct()
            kind, packed = size(header, _PAGE_TYPE), size(header, _PAGE_PACKED_SIZE)
            cursor.skip(packed)
            unpacked = max(size(header, _PAGE_UNPACKED_SIZE), packed)
            total, largest = total + unpacked, max(largest, unpacked)
            if kind not in _OWN_HEADERS:
                continue
            own, encoding = _OWN_HEADERS[kind]
            if refused := _UNBOUNDED_ENCODINGS.get(size(header[own], encoding)):
                detail = (
                    f"column {label} has the Parquet encoding {refused}, which is not read; "
                    "write it with a dictionary, as PyArrow and Polars do by default"
                )
                raise Problem(Code.UNSUPPORTED_FORMAT, detail)
            if kind == _DICTIONARY_PAGE:
                entries += size(header[own], _OWN_VALUES)
            else:
                values += size(header[own], _OWN_VALUES)
        return Chunk(size(group, _GROUP_ROWS), values, entries, total, largest)

    def _count_page(self) -> None:
        self._pages += 1
        if self._pages > MOST_PAGES:
            detail = f"the Parquet body has more than {MOST_PAGES} pages; write larger ones"
            raise Problem(Code.UNPACKED_TOO_LARGE, detail)

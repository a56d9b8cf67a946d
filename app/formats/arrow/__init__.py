"""Arrow IPC, as a table (a column is a tensor's rows) or a bundle (a cell is a whole tensor)."""

from app.formats.arrow.framing import FILE_MAGIC, STREAM_MAGIC
from app.formats.arrow.reading import glance, read
from app.formats.arrow.writing import write, write_file

MAGICS = (FILE_MAGIC, STREAM_MAGIC)

__all__ = ["MAGICS", "glance", "read", "write", "write_file"]

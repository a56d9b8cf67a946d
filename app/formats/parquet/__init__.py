"""Parquet, which is read as the Arrow table that it stores."""

from app.formats.parquet.framing import MAGIC, footer_length
from app.formats.parquet.reading import read
from app.formats.parquet.writing import write

__all__ = ["MAGIC", "footer_length", "read", "write"]

"""Parquet, which is read as the Arrow table that it stores. Nothing writes it."""

from app.formats.parquet.framing import MAGIC, footer_length
from app.formats.parquet.reading import read

__all__ = ["MAGIC", "footer_length", "read"]

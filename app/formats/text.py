"""Text formats that are not read, as they declare no dtypes, and the line that converts each."""

import codecs
import re

# Beside any of the others, a comma is more likely a decimal mark or a part of some text.
_SEPARATORS = ("\t", ";", "|", ",")
_CONTROLS = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x19]")
_MATRIX_MARKET = re.compile(r"(?i)\s*%%?MatrixMarket\s+\w+\s+(array)?")


def advice_for(start: bytes) -> str | None:
    """What a body that begins so is, and what to do with it. None if it is neither."""
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = start.decode("utf-16" if wide else "utf-8-sig", "replace")
    if found := _MATRIX_MARKET.match(text):
        save = "numpy.save('in.npy'" if found[1] else "scipy.sparse.save_npz('in.npz'"
        return f"a Matrix Market file; convert it with {save}, scipy.io.mmread('in.mtx'))"
    lines = text.strip().splitlines()
    if not lines or lines[0].startswith("<") or _CONTROLS.search(text):
        return None
    separator = max(_SEPARATORS, key=lambda each: sum(each in line for line in lines))
    if separator not in text and len(lines) == 1:
        return None
    options = (
        f", sep={separator!r}" if separator in text and separator != "," else ""
    ) + ", encoding='utf-16'" * wide
    return f"CSV; convert it with pandas.read_csv('in.csv'{options}).to_parquet('in.parquet')"

"""Where the result of each of many files goes."""

import os
from collections import Counter
from pathlib import Path

_BY_FORMAT = {"scipy": ".npz", "arrow-bundle": ".arrow"}
_BY_INPUT = {
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc", ".parquet"), ".arrow"),
    ".json": ".json",
    ".safetensors": ".safetensors",
}


def outputs_for(files: list[Path], folder: Path, reply_format: str | None) -> dict[Path, Path]:
    """The files' places below their common folder are kept, so that equal names do not meet."""
    whole = {file: Path(os.path.abspath(file)) for file in files}
    root = os.path.commonpath([path.parent for path in whole.values()])
    short, long = {}, {}
    for file, path in whole.items():
        place = folder / path.relative_to(root)
        bare = place.with_suffix("") if place.suffix in (".gz", ".zst") else place
        if reply_format:
            extension = _BY_FORMAT.get(reply_format, f".{reply_format}")
        else:
            extension = _BY_INPUT.get(bare.suffix.lower(), ".npz")
        short[file], long[file] = bare.with_suffix(extension), Path(f"{place}{extension}")
    counts = Counter(short.values())
    outputs = {file: short[file] if counts[short[file]] == 1 else long[file] for file in files}
    ((output, count),) = Counter(outputs.values()).most_common(1)
    if count > 1:
        raise ValueError(f"two files would both give {output}; rename one")
    return outputs

"""A job's folder.

It holds `manifest.json`, with the request and each input's place; `inputs`; a hard link to each
durable tensor that the job uses; and `results`, which only grows. A place is a tensor's file,
offset, spec and checksum. In format 2 it had no checksum.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import Code, Problem
from app.formats.common import Piece, bytes_of
from app.memory import ALIGNMENT
from app.pool.placement import HostTensor, TensorHandle, arrays_of
from app.store import files
from app.store.checksums import Stored, checksum_of
from app.tensors import TensorSpec

RESULTS, _MANIFEST = "results", "manifest.json"


class Manifest(NamedTuple):
    request: dict[str, Any]
    inputs: dict[str, Stored]


def write_inputs(
    folder: Path,
    request: Mapping[str, Any],
    tensors: Mapping[str, TensorHandle],
    durable: Mapping[str, Stored],
) -> int:
    """`durable` has those of `tensors` that are in files. Gives the manifest's checksum."""
    with files.reporting_a_full_disk():
        folder.mkdir(mode=0o700)
    places: dict[str, list[Any]] = {}
    for name, (part, checksum) in durable.items():
        # Where the file system has no hard links, it is copied with the rest.
        with suppress(OSError):
            os.link(str(part.file), folder / (link := f"input-{len(places)}"))
            places[name] = [link, part.offset, part.spec.as_json(), checksum]
    others = {name: tensor for name, tensor in tensors.items() if name not in places}
    files.write_new(folder / "inputs", _laid_out(others, places))
    manifest = json.dumps({"request": request, "inputs": places}).encode()
    files.write_new(folder / _MANIFEST, [manifest])
    files.write_new(folder / RESULTS, [])
    files.sync(folder)
    files.sync(folder.parent)
    return checksum_of(manifest)


def _laid_out(tensors: Mapping[str, TensorHandle], places: dict[str, list[Any]]) -> Iterator[Piece]:
    """The bytes of `inputs`. Each tensor's place goes into `places`."""
    offset = 0
    for name, array in arrays_of(tensors).items():
        data, padding = bytes_of(array), -array.nbytes % ALIGNMENT
        places[name] = ["inputs", offset, TensorSpec.of(array).as_json(), checksum_of(data)]
        yield from (data, bytes(padding))
        offset += array.nbytes + padding


def _stored(file: Path, offset: int, spec: Any, checksum: int | None = None) -> Stored:
    return Stored(HostTensor(TensorSpec.from_json(spec), offset, file=file), checksum)


def read_manifest(folder: Path, checksum: int | None) -> Manifest:
    try:
        text = (folder / _MANIFEST).read_bytes()
    except FileNotFoundError:
        detail = "the job's inputs are missing from the state folder"
        raise Problem(Code.TENSOR_LOST, detail) from None
    if checksum in (None, checksum_of(text)):
        with suppress(ValueError, LookupError, TypeError):
            found = json.loads(text)
            inputs = {n: _stored(folder / file, *at) for n, (file, *at) in found["inputs"].items()}
            return Manifest(found["request"], inputs)
    raise Problem(Code.TENSOR_LOST, f"the job's {_MANIFEST} in the state folder is damaged")


def damaged_inputs(inputs: Mapping[str, Stored]) -> dict[str, Problem]:
    return {
        name: Problem(Code.TENSOR_LOST, f"the file of {name} in the state folder {damage}", name)
        for name, stored in inputs.items()
        if (damage := stored.damage())
    }


class ItemResults(NamedTuple):
    # Each one's spec, offset in `results`, and checksum.
    tensors: dict[str, tuple[TensorSpec, int, int]]
    shares_rows: bool

    def as_text(self) -> str:
        tensors = {name: [spec.as_json(), *rest] for name, (spec, *rest) in self.tensors.items()}
        return json.dumps([tensors, self.shares_rows])


def results_of(folder: Path, text: str) -> tuple[dict[str, Stored], bool]:
    """One item's tensors, and whether they share their rows."""
    (tensors, shares_rows), file = json.loads(text), folder / RESULTS
    found = {name: _stored(file, at, spec, *rest) for name, (spec, at, *rest) in tensors.items()}
    return found, shares_rows


def lost_results(folder: Path, items: Iterable[tuple[str, str]]) -> dict[str, Problem]:
    """Of these items, each with its results as text, those whose results are not as written."""
    lost = {}
    for item, text in items:
        damages = (stored.damage() for stored in results_of(folder, text)[0].values())
        if damage := next(filter(None, damages), None):
            detail = f"the file of the job's results in the state folder {damage}"
            lost[item] = Problem(Code.TENSOR_LOST, detail)
    return lost

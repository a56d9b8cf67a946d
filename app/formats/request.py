"""From a body to tensors, in two stages: headers in the front process, bulk in a worker."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.formats import arrow, compression, json, npy, npz, parquet, safetensors, scipy, text
from app.formats.common import Selection, damaged
from app.formats.reply import Format
from app.memory import Memory
from app.settings import Limits
from app.tensors import Array, TensorSpec

# A JSON body up to this size is its own header: it is read twice, to be refused early.
_SMALL_JSON = 1 << 14
_SMALL_JSON_MEMORY = 1 << 21
# A longer safetensors header is left to a worker, where its objects count as the call's memory.
_SMALL_HEADER = 1 << 20
_HEADER_SWELLS = 32

_MAGICS = {
    **dict.fromkeys(npz.MAGICS, Format.NPZ),
    **dict.fromkeys(arrow.MAGICS, Format.ARROW),
    npy.MAGIC: Format.NPY,
    parquet.MAGIC: Format.ARROW,
}
# After any byte-order mark and white space, in UTF-8 or UTF-16.
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")
_ADVICE = "send safetensors, Parquet, npz, npy, Arrow IPC or JSON"
_STRANGERS = (
    (rb"\x80[\x02-\x05]", f"a pickle, and {npz.PICKLE_ADVICE}"),
    (rb"BZh[1-9]|\xfd7zXZ|\x04\x22\x4d\x18", "bzip2, xz or lz4 data; use gzip or zstd instead"),
    (rb"\x89HDF", f"an HDF5 file; {_ADVICE}"),
    (rb"FEA1", "a Feather 1 file; save it as version 2"),
    (rb"PARE", "an encrypted Parquet file; save it without encryption"),
    (rb"--", "a multipart form; send the file itself, as with curl --data-binary @in.npz"),
)


class Sparse(NamedTuple):
    """A SciPy file. Its tensors are made from its members, and may have others beside them."""

    parts: dict[str, npz.Member]
    # For each tensor that the call takes, which of `scipy.TENSORS` it is.
    made: dict[str, str]
    others: dict[str, npz.Member]


class Outline(NamedTuple):
    """What a body's headers say. It holds no tensor data, so it can travel to a worker."""

    # Only a guess while `specs` is None: `unpack` has the last word.
    format: Format
    # None if they show only once the body is unpacked.
    specs: dict[str, TensorSpec] | None
    members: dict[str, npz.Member] | None = None
    sparse: Sparse | None = None
    compressed: bool = False


def _sniff(body: memoryview) -> Format | None:
    """None for a compressed body."""
    start = bytes(body[:4096])
    # First, since its length may look like any magic.
    if safetensors.START.match(start):
        return Format.SAFETENSORS
    if compression.codec_of(body):
        return None
    for magic, found in _MAGICS.items():
        if start.startswith(magic):
            return found
    if any(magic.startswith(start) for magic in (*_MAGICS, *compression.MAGICS)):
        raise damaged(f"the body ends after {len(start)} bytes, inside the mark of its format")
    for pattern, what in _STRANGERS:
        if re.match(pattern, start):
            raise Problem(Code.UNSUPPORTED_FORMAT, f"the body is {what}")
    if _JSON_START.match(start) or start.isspace():
        return Format.JSON
    if advice := text.advice_for(start):
        raise Problem(Code.UNSUPPORTED_FORMAT, f"the body is {advice}")
    detail = f"the body begins with {excerpt(start[:12])}, as no known format does; {_ADVICE}"
    raise Problem(Code.UNSUPPORTED_FORMAT, detail)


def _json_specs(body: memoryview, selection: Selection) -> dict[str, TensorSpec] | None:
    try:
        tensors = json.read(body, selection, Memory(_SMALL_JSON_MEMORY))
    except Problem as refusal:
        if refusal.code is not Code.RESULT_TOO_LARGE:
            raise
        return None
    return {name: TensorSpec.of(array) for name, array in tensors.items()}


def _of_members(found: Format, members: dict[str, npz.Member]) -> Outline:
    return Outline(found, {name: member.header.spec for name, member in members.items()}, members)


def _npy_outline(body: memoryview, selection: Selection) -> Outline:
    length = npy.header_length(body) if len(body) >= npy.SHORTEST else len(body)
    start = bytes(body[: min(max(length, npy.SHORTEST), npy.LONGEST_HEADER)])
    read = _npy_outline_again if selection.columns is None else _read_npy_outline
    return read(start, len(body), selection)


def _read_npy_outline(start: bytes, size: int, selection: Selection) -> Outline:
    if not (selection.positional or selection.numbered) and selection.columns is None:
        detail = (
            "an npy body is the first input that is still open, but this call has none; "
            "send no body, or a format that names its tensors, such as npz"
        )
        raise Problem(Code.UNKNOWN_TENSOR, detail)
    members = {}
    for name in selection.choose(["arr_0"]):
        header = npy.read_header(name, start, size)
        members[name] = npz.Member(header, header.length, header.spec.nbytes)
    return _of_members(Format.NPY, members)


_npy_outline_again = lru_cache(maxsize=256)(_read_npy_outline)


def _safetensors_members(body: memoryview, selection: Selection) -> dict[str, npz.Member]:
    return {
        name: npz.Member(npy.Header(spec, False, False, 0), offset, spec.nbytes)
        for name, (spec, offset) in safetensors.locate(body, selection).items()
    }


def _zip_outline(body: memoryview, selection: Selection, max_unpacked: int) -> Outline:
    labels, entries = npz.directory(body)
    if not scipy.is_sparse_file(labels):
        chosen = {name: entries[place] for name, place in selection.choose(labels).items()}
        return _of_members(Format.NPZ, npz.find_members(body, chosen, max_unpacked))

    by_label = dict(zip(labels, entries, strict=True))
    offered = [*scipy.TENSORS, *(label for label in labels if label not in scipy.PARTS)]
    try:
        taken = {name: offered[place] for name, place in selection.choose(offered).items()}
    except Problem as refusal:
        detail = f"a SciPy sparse file gives {', '.join(scipy.TENSORS)}, and {refusal.detail}"
        raise Problem(refusal.code, detail, refusal.field) from None
    made = {name: label for name, label in taken.items() if label in scipy.TENSORS}
    parts = [label for label in by_label if label in scipy.PARTS]
    others = {name: label for name, label in taken.items() if name not in made}
    needed = {label: by_label[label] for label in (*parts, *others.values())}
    members = npz.find_members(body, needed, max_unpacked)
    sparse = Sparse(
        {label: members[label] for label in parts},
        made,
        {name: members[label] for name, label in others.items()},
    )
    return Outline(Format.SCIPY, None, sparse=sparse)


def _is_parquet(body: memoryview) -> bool:
    return body[: len(parquet.MAGIC)] == parquet.MAGIC


def outline(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    """May rearrange the body in place, so call it once. Callers must not change the outline."""
    if not body:
        return Outline(Format.NPZ, {}, {})
    found = _sniff(body)
    if found is None:
        return Outline(Format.NPZ, None, compressed=True)
    if found is Format.NPZ:
        return _zip_outline(body, selection, limits.max_body_bytes)
    if found is Format.NPY:
        return _npy_outline(body, selection)
    if found is Format.SAFETENSORS:
        if safetensors.header_length(body) > _SMALL_HEADER:
            return Outline(found, None)
        return _of_members(found, _safetensors_members(body, selection))
    if found is Format.JSON:
        return Outline(found, _json_specs(body, selection) if len(body) <= _SMALL_JSON else None)
    if _is_parquet(body):
        # A footer can be long and costly, so only a worker parses it.
        parquet.footer_length(body)
        return Outline(found, None)
    bundled, specs = arrow.glance(body, selection, limits.max_body_bytes)
    return Outline(Format.ARROW_BUNDLE if bundled else Format.ARROW, specs)


def layout_in_place(known: Outline) -> dict[str, tuple[TensorSpec, int]] | None:
    """Each tensor's spec and its offset in the body, if all can be used just as they are."""
    if known.members is None:
        return None
    for header, offset, _, crc in known.members.values():
        dtype = header.spec.dtype
        needs_work = crc is not None or header.swapped or header.fortran or dtype.kind in "UM"
        if needs_work or offset % dtype.alignment:
            return None
    return {name: (each.header.spec, each.offset) for name, each in known.members.items()}


class Unpacked(NamedTuple):
    # Of the body, inside any compression.
    format: Format
    tensors: dict[str, Array]


def _loaded(
    body: memoryview, members: Mapping[str, npz.Member], memory: Memory
) -> dict[str, Array]:
    return {name: npz.load(name, member, body, memory) for name, member in members.items()}


def unpack(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    """Contiguous, aligned tensors in native byte order: views of the body wherever it allows.

    The body is not changed.
    """
    if known.compressed:
        body = compression.decompressed(body, limits.max_body_bytes, memory)
        known = outline(body, selection, limits)
        if known.compressed:
            detail = "the body is compressed twice; send it with one layer of gzip or zstd"
            raise Problem(Code.UNSUPPORTED_FORMAT, detail)
    found = known.format
    if known.members is not None:
        tensors = _loaded(body, known.members, memory)
    elif known.sparse is not None:
        coo = scipy.read(_loaded(body, known.sparse.parts, memory), memory)
        tensors = {name: coo[label] for name, label in known.sparse.made.items()}
        tensors |= _loaded(body, known.sparse.others, memory)
    elif found is Format.SAFETENSORS:
        needed = safetensors.header_length(body) * _HEADER_SWELLS
        memory.require(needed, what="the safetensors header")
        tensors = _loaded(body, _safetensors_members(body, selection), memory)
    elif found is Format.JSON:
        tensors = json.read(body, selection, memory)
    elif _is_parquet(body):
        bundled, tensors = parquet.read(body, selection, limits.max_body_bytes, memory)
        found = Format.ARROW_BUNDLE if bundled else Format.ARROW
    else:
        tensors = arrow.read(body, selection, limits.max_body_bytes, memory)
    return Unpacked(found, tensors)


def read(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> dict[str, Array]:
    return unpack(body, known, selection, limits, memory).tensors

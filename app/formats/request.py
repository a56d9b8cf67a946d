"""From a body to tensors, in two stages: headers in the front process, bulk in a worker.

Each format is one row of `_READERS`, with a function for each stage.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.formats import arrow, compression, json, npy, npz, parquet, safetensors, scipy, text
from app.formats.common import Layout, Selection, damaged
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

_MAGICS = (*npz.MAGICS, *arrow.MAGICS, npy.MAGIC, parquet.MAGIC, *compression.MAGICS)
# After any byte-order mark and white space, in UTF-8 or UTF-16.
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]|\s+\Z")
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


class Outline(NamedTuple):
    """What a body's headers say. It holds no tensor data, so it can travel to a worker."""

    # Its key in `_READERS`.
    reader: str
    # The reply's format follows from this. It is only a guess while `specs` is None.
    format: Format
    # None if they show only once the body is unpacked.
    specs: dict[str, TensorSpec] | None = None
    # Where each tensor lies in the body, if all can be used just as they are.
    layout: Layout | None = None
    # Of NumPy's and SciPy's files.
    members: Mapping[str, npz.Member] = {}
    sparse: Sparse | None = None


class Unpacked(NamedTuple):
    # The reply's format follows from this.
    format: Format
    tensors: dict[str, Array]


def outline(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    """May rearrange the body in place, so call it once. Callers must not change the outline."""
    if not body:
        return Outline("npz", Format.NPZ, {}, {})
    return _reader_of(body).outline(body, selection, limits)


def outline_cost(body: memoryview) -> int:
    """In bytes that take as long to go through. Most formats' headers are a small part."""
    return min(_reader_of(body).cost(body), len(body)) if body else 0


def unpack(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    """Contiguous, aligned tensors in native byte order: views of the body wherever it allows.

    The body is not changed.
    """
    return _READERS[known.reader].unpack(body, known, selection, limits, memory)


def _reader_of(body: memoryview) -> "_Reader":
    start = bytes(body[:4096])
    for reader in _READERS.values():
        if reader.start.match(start):
            return reader
    if any(magic.startswith(start) for magic in _MAGICS):
        raise damaged(f"the body ends after {len(start)} bytes, inside the mark of its format")
    strangers = (what for pattern, what in _STRANGERS if re.match(pattern, start))
    if what := next(strangers, None) or text.advice_for(start):
        raise Problem(Code.UNSUPPORTED_FORMAT, f"the body is {what}")
    detail = f"the body begins with {excerpt(start[:12])}, as no known format does; {_ADVICE}"
    raise Problem(Code.UNSUPPORTED_FORMAT, detail)


def _cost_of_safetensors(body: memoryview) -> int:
    return safetensors.header_length(body) * _HEADER_SWELLS


def _outline_safetensors(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    if safetensors.header_length(body) > _SMALL_HEADER:
        return Outline("safetensors", Format.SAFETENSORS)
    layout = safetensors.locate(body, selection)
    specs = {name: spec for name, (spec, _) in layout.items()}
    return Outline("safetensors", Format.SAFETENSORS, specs, _if_aligned(layout))


def _unpack_safetensors(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    if known.specs is None:
        needed = safetensors.header_length(body) * _HEADER_SWELLS
        memory.require(needed, what="the safetensors header")
    tensors = {}
    for name, (spec, offset) in safetensors.locate(body, selection).items():
        memory.stop_if_cancelled()
        header = npy.Header(spec, False, False, 0)
        tensors[name] = npy.as_tensor(name, header, body[offset : offset + spec.nbytes], memory)
    return Unpacked(Format.SAFETENSORS, tensors)


def _if_aligned(layout: Layout) -> Layout | None:
    return None if any(at % spec.dtype.alignment for spec, at in layout.values()) else layout


def _outline_compressed(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    return Outline("compressed", Format.NPZ)


def _unpack_compressed(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    body = compression.decompressed(body, limits.max_body_bytes, memory)
    if (inner := outline(body, selection, limits)).reader == known.reader:
        detail = "the body is compressed twice; send it with one layer of gzip or zstd"
        raise Problem(Code.UNSUPPORTED_FORMAT, detail)
    return unpack(body, inner, selection, limits, memory)


def _of_members(found: Format, members: dict[str, npz.Member]) -> Outline:
    specs = {name: member.header.spec for name, member in members.items()}
    for header, _, _, crc in members.values():
        if crc is not None or header.swapped or header.fortran or header.spec.dtype.kind in "UM":
            return Outline(found.value, found, specs, None, members)
    layout = {name: (specs[name], member.offset) for name, member in members.items()}
    return Outline(found.value, found, specs, _if_aligned(layout), members)


def _outline_npy(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    length = npy.header_length(body) if len(body) >= npy.SHORTEST else len(body)
    start = bytes(body[: min(max(length, npy.SHORTEST), npy.LONGEST_HEADER)])
    read = _read_npy_header_again if selection.columns is None else _read_npy_header
    return read(start, len(body), selection)


def _read_npy_header(start: bytes, size: int, selection: Selection) -> Outline:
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


_read_npy_header_again = lru_cache(maxsize=256)(_read_npy_header)


def _outline_npz(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    labels, entries = npz.directory(body)
    if not scipy.is_sparse_file(labels):
        chosen = {name: entries[place] for name, place in selection.choose(labels).items()}
        return _of_members(Format.NPZ, npz.find_members(body, chosen, limits.max_body_bytes))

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
    members = npz.find_members(body, needed, limits.max_body_bytes)
    sparse = Sparse({label: members[label] for label in parts}, made)
    beside = {name: members[label] for name, label in others.items()}
    return Outline("npz", Format.SCIPY, members=beside, sparse=sparse)


def _unpack_members(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    def loaded(members: Mapping[str, npz.Member]) -> dict[str, Array]:
        return {name: npz.load(name, member, body, memory) for name, member in members.items()}

    tensors = {}
    if known.sparse is not None:
        coo = scipy.read(loaded(known.sparse.parts), memory)
        tensors = {name: coo[label] for name, label in known.sparse.made.items()}
    return Unpacked(known.format, tensors | loaded(known.members))


def _outline_arrow(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    bundled, specs = arrow.glance(body, selection, limits.max_body_bytes)
    return Outline("arrow", Format.ARROW_BUNDLE if bundled else Format.ARROW, specs)


def _unpack_arrow(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    return Unpacked(known.format, arrow.read(body, selection, limits.max_body_bytes, memory))


def _outline_parquet(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    """A footer can be long and costly, so only a worker parses it."""
    parquet.footer_length(body)
    return Outline("parquet", Format.ARROW)


def _unpack_parquet(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    """It is answered in Arrow, which holds the same tables and takes less time to write."""
    bundled, tensors = parquet.read(body, selection, limits.max_body_bytes, memory)
    return Unpacked(Format.ARROW_BUNDLE if bundled else Format.ARROW, tensors)


def _outline_json(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    if len(body) <= _SMALL_JSON:
        try:
            tensors = json.read(body, selection, Memory(_SMALL_JSON_MEMORY))
            return Outline("json", Format.JSON, {n: TensorSpec.of(x) for n, x in tensors.items()})
        except Problem as refusal:
            if refusal.code is not Code.RESULT_TOO_LARGE:
                raise
    return Outline("json", Format.JSON)


def _unpack_json(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    return Unpacked(Format.JSON, json.read(body, selection, memory))


class _Reader(NamedTuple):
    # The first bytes of such a body.
    start: re.Pattern[bytes]
    outline: Callable[[memoryview, Selection, Limits], Outline]
    unpack: Callable[[memoryview, Outline, Selection, Limits, Memory], Unpacked]
    # Of `outline`, if it may go through more than a few kilobytes.
    cost: Callable[[memoryview], int] = lambda body: 0


def _any_of(*magics: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, magics)))


_READERS = {
    # First, since the length that it starts with may look like any magic.
    "safetensors": _Reader(
        safetensors.START, _outline_safetensors, _unpack_safetensors, _cost_of_safetensors
    ),
    "npy": _Reader(_any_of(npy.MAGIC), _outline_npy, _unpack_members),
    "npz": _Reader(_any_of(*npz.MAGICS), _outline_npz, _unpack_members, len),
    "arrow": _Reader(_any_of(*arrow.MAGICS), _outline_arrow, _unpack_arrow, len),
    "parquet": _Reader(_any_of(parquet.MAGIC), _outline_parquet, _unpack_parquet),
    "compressed": _Reader(compression.START, _outline_compressed, _unpack_compressed),
    "json": _Reader(_JSON_START, _outline_json, _unpack_json),
}

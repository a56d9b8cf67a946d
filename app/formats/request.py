"""From a body to tensors, in two stages: headers in the front process, bulk in a worker."""

import re
from typing import NamedTuple

from app.errors import Code, Problem, excerpt
from app.formats import arrow, json, npy, npz
from app.formats.common import Selection, damaged
from app.formats.reply import Format
from app.memory import Memory
from app.settings import Limits
from app.tensors import Array, TensorSpec

# A JSON body up to this size is its own header: it is read twice, to be refused early.
_SMALL_JSON = 1 << 14
_SMALL_JSON_MEMORY = 1 << 21

_MAGICS = {
    **dict.fromkeys(npz.MAGICS, Format.NPZ),
    **dict.fromkeys(arrow.MAGICS, Format.ARROW),
    npy.MAGIC: Format.NPY,
}
# After any byte-order mark and white space, in UTF-8 or UTF-16.
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")
_ADVICE = "send npz, npy, Arrow IPC or JSON"
_STRANGERS = (
    (rb"\x80[\x02-\x05]", f"a pickle, and {npz.PICKLE_ADVICE}"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd", "gzip or zstd data; unpack it, or use numpy.savez_compressed"),
    (rb"PAR1", f"a Parquet file; {_ADVICE}"),
    (rb"(?s).{4}\0{4}\{", f"a safetensors file; {_ADVICE}"),
    (rb"--", "a multipart form; send the file itself, as with curl --data-binary @in.npz"),
)


class Outline(NamedTuple):
    """What a body's headers say. It holds no tensor data, so it can travel to a worker."""

    format: Format
    # None if they show only once the body is unpacked.
    specs: dict[str, TensorSpec] | None
    members: dict[str, npz.Member] | None = None


def _sniff(body: memoryview) -> Format:
    start = bytes(body[:4096])
    for magic, found in _MAGICS.items():
        if start.startswith(magic):
            return found
        if magic.startswith(start):
            raise damaged(f"the body ends after {len(start)} bytes, inside the mark of {found}")
    for pattern, what in _STRANGERS:
        if re.match(pattern, start):
            raise Problem(Code.UNSUPPORTED_FORMAT, f"the body is {what}")
    if _JSON_START.match(start) or start.isspace():
        return Format.JSON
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


def outline(body: memoryview, selection: Selection, limits: Limits) -> Outline:
    """May rearrange the body in place, so call it once."""
    if not body:
        return Outline(Format.NPZ, {}, {})
    found = _sniff(body)
    if found is Format.ARROW:
        bundled, specs = arrow.glance(body, selection, limits.max_body_bytes)
        return Outline(Format.ARROW_BUNDLE if bundled else Format.ARROW, specs)
    if found is Format.JSON:
        return Outline(found, _json_specs(body, selection) if len(body) <= _SMALL_JSON else None)
    if found is Format.NPZ:
        members = npz.find_members(body, selection, limits.max_body_bytes)
    else:
        members = {}
        for name in selection.choose(["arr_0"]):
            header = npy.read_header(name, body, len(body))
            members[name] = npz.Member(header, header.length, header.spec.nbytes)
    return Outline(found, {name: member.header.spec for name, member in members.items()}, members)


def offsets_in_place(known: Outline) -> dict[str, int] | None:
    """Where each tensor lies in the body, if all can be used just as they are."""
    if known.members is None:
        return None
    for header, offset, _, crc in known.members.values():
        dtype = header.spec.dtype
        needs_work = crc is not None or header.swapped or header.fortran or dtype.kind == "U"
        if needs_work or offset % dtype.alignment:
            return None
    return {name: member.offset for name, member in known.members.items()}


class Unpacked(NamedTuple):
    # Of the body, inside any compression.
    format: Format
    tensors: dict[str, Array]


def unpack(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> Unpacked:
    return Unpacked(known.format, read(body, known, selection, limits, memory))


def read(
    body: memoryview, known: Outline, selection: Selection, limits: Limits, memory: Memory
) -> dict[str, Array]:
    """Contiguous, aligned tensors in native byte order: views of the body wherever it allows."""
    if known.members is not None:
        return {
            name: npz.load(name, member, body, memory) for name, member in known.members.items()
        }
    if known.format is Format.JSON:
        return json.read(body, selection, memory)
    return arrow.read(body, selection, limits.max_body_bytes, memory)

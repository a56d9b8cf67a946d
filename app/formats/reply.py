"""Choosing a reply's format, and writing the binary ones."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from app.errors import Code, Problem
from app.formats import arrow, json, npy, npz, parquet, safetensors, scipy
from app.formats.common import Piece, listed
from app.memory import Memory
from app.tensors import Array, TensorSpec


class Format(StrEnum):
    NPZ = "npz"
    NPY = "npy"
    ARROW = "arrow"
    ARROW_BUNDLE = "arrow-bundle"
    SAFETENSORS = "safetensors"
    JSON = "json"
    SCIPY = "scipy"
    FEATHER = "feather"
    PARQUET = "parquet"


MEDIA_TYPES = {
    Format.NPZ: "application/x-npz",
    Format.NPY: "application/x-npy",
    Format.ARROW: "application/vnd.apache.arrow.stream",
    Format.ARROW_BUNDLE: "application/vnd.apache.arrow.stream",
    Format.SAFETENSORS: "application/x-safetensors",
    Format.JSON: "application/json",
    Format.SCIPY: "application/x-scipy-npz",
    Format.FEATHER: "application/vnd.apache.arrow.file",
    Format.PARQUET: "application/vnd.apache.parquet",
}

# These hold too little to be a reply unless it is asked for.
_ANSWERED_IN_NPZ = (Format.NPY, Format.SCIPY)
_TABLE_FILES = (Format.FEATHER, Format.PARQUET)


class FormatPreference(NamedTuple):
    """What a caller said about the reply: by `format=`, and by the media type it accepts."""

    named: Format | None = None
    accepted: Format | None = None

    def choose(
        self, request: Format, results: Mapping[str, TensorSpec], shares_rows: bool
    ) -> Format:
        chosen = (
            self.named or self.accepted or (Format.NPZ if request in _ANSWERED_IN_NPZ else request)
        )
        # Only `format=arrow` insists on a table.
        if (
            chosen is Format.ARROW
            and not self.named
            and (request is Format.ARROW_BUNDLE or not shares_rows)
        ):
            return Format.ARROW_BUNDLE
        # With no results, as when all are kept, there may be no reply to write.
        if results:
            _check_fit(chosen, results)
        return chosen


def _check_fit(chosen: Format, results: Mapping[str, TensorSpec]) -> None:
    if chosen is Format.NPY and len(results) != 1:
        detail = f"npy holds one tensor, not {listed(results)}: pick one with outputs="
        raise Problem(Code.INVALID_PARAMETER, detail, "format")
    one_row = chosen in _TABLE_FILES and not any(spec.rank for spec in results.values())
    if chosen in (Format.ARROW, *_TABLE_FILES) and not one_row:
        rows = {spec.sizes[:1] for spec in results.values()} - {(None,)}
        if len(rows) > 1 or () in rows:
            shapes = listed([f"{name} {spec.sizes}" for name, spec in results.items()])
            detail = f"a table needs one first axis, but has {shapes}: "
            detail += "pick some with outputs=, or use format=arrow-bundle"
            raise Problem(Code.INVALID_PARAMETER, detail, "format")
    if chosen is Format.SAFETENSORS:
        safetensors.check_fit(results)
    if chosen is Format.SCIPY:
        scipy.check_fit(results)


def is_rendered(chosen: Format) -> bool:
    """Whether a worker must make the whole reply, as it is more than headers around the tensors."""
    return chosen in (Format.JSON, Format.SCIPY, Format.PARQUET)


def render(
    chosen: Format, results: Mapping[str, Array], inputs: Mapping[str, Array], memory: Memory
) -> bytes:
    if chosen is Format.SCIPY:
        return scipy.write(results, inputs.get("shape"), memory)
    if chosen is Format.PARQUET:
        _check_fit(chosen, {name: TensorSpec.of(array) for name, array in results.items()})
        return parquet.write(results, memory)
    return json.write(results, memory)


def write(chosen: Format, tensors: Mapping[str, Array]) -> list[Piece]:
    """Any format that is not rendered."""
    if chosen is Format.NPZ:
        return npz.write(tensors)
    if chosen is Format.NPY and len(tensors) == 1:
        return npy.write(*tensors.values())
    _check_fit(chosen, {name: TensorSpec.of(array) for name, array in tensors.items()})
    if chosen is Format.SAFETENSORS:
        return safetensors.write(tensors)
    if chosen is Format.FEATHER:
        return arrow.write_file(tensors)
    return arrow.write(tensors, bundled=chosen is Format.ARROW_BUNDLE)

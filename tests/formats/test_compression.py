import gzip

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import scipy.sparse

from app.formats.reply import Format
from tests.formats.files import assert_same, parquet, refused, sparse_file, unpack, zstd
from tests.support.bodies import arrow
from tests.support.server import npy, npz

X = np.arange(50.0)


def zstd_of_no_declared_size(data):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


every_codec = pytest.mark.parametrize("pack", [gzip.compress, zstd, zstd_of_no_declared_size])


@every_codec
@pytest.mark.parametrize(
    ("body", "inside"),
    [
        (npy(X), Format.NPY),
        (npz(x=X), Format.NPZ),
        (npz(np.savez_compressed, x=X), Format.NPZ),
        (safetensors.numpy.save({"x": X}), Format.SAFETENSORS),
        (sparse_file(scipy.sparse.eye_array(3)), Format.SCIPY),
        (arrow({"x": X}), Format.ARROW),
        (arrow({"x": [{"data": X, "shape": [5, 10]}]}), Format.ARROW_BUNDLE),
        (parquet({"x": X}), Format.ARROW),
        ('{"x":\r\n[1]}'.encode("utf-16"), Format.JSON),
        (b"", Format.NPZ),
    ],
    ids=lambda value: value if isinstance(value, Format) else "",
)
def test_around_any_format(pack, body, inside):
    unpacked = unpack(pack(body))
    assert unpacked.format is inside
    assert_same(unpacked.tensors, unpack(body).tensors)


@every_codec
def test_many_frames(pack):
    x = np.arange(400_000) % 7
    body = npy(x)
    frames = [pack(part) for part in (body[:3], b"", body[3:2_000_000], body[2_000_000:])]
    assert_same(unpack(b"".join(frames)).tensors, {"value": x})


def test_skippable_frames_and_padding():
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    for body in (skippable + zstd(npy(X)) + skippable, gzip.compress(npy(X)) + bytes(100)):
        assert_same(unpack(body).tensors, {"value": X})


@every_codec
def test_a_stream_cut_anywhere(pack):
    body = pack(npy(X))
    for length in range(1, len(body)):
        refused(body[:length], "damaged_body")
    refused(body + body[:-1], "damaged_body", "cut short")
    refused(body + b"other bytes", "damaged_body")


def test_a_wrong_checksum():
    body = bytearray(gzip.compress(npy(X)))
    body[-6] ^= 1
    refused(body, "damaged_body", "CRC")


@every_codec
def test_a_bomb(pack):
    body = pack(bytes(1 << 20)) * 10_000
    refused(body, "unpacked_too_large", "47.68 MiB")
    refused(body, "result_too_large", "the unpacked body", memory=1 << 22)


@every_codec
def test_what_is_inside_is_checked(pack):
    refused(pack(gzip.compress(npy(X))), "unsupported_format", "twice")
    refused(pack(b"x,y\n1,2\n"), "unsupported_format", "CSV")
    refused(pack(npy(X)[:-1]), "damaged_body")

import io
import struct
import zipfile

import numpy as np
import pytest

from app.formats import npz as npz_format
from app.tensors import BOOL, NUMBERS, dtype_named
from tests.support.bodies import read, refusal
from tests.support.server import npy, npz

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + data


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "x",
    [
        X,
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(">i8").T,
        X[0, 0, 0],
        X[:0],
        X.astype("U3"),
    ],
)
def test_any_order_of_memory_and_bytes(save, x):
    np.testing.assert_array_equal(read(npz(save, index=[1], x=x))["x"], x)
    np.testing.assert_array_equal(read(npy(x))["x"], x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_of_many_steps(save):
    x, index = np.random.default_rng(0).random(700_001), np.zeros(3_000_001, np.int8)
    found = read(npz(save, index=index, x=x))
    assert np.array_equal(found["x"], x) and np.array_equal(found["index"], index)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(version):
    file = io.BytesIO()
    np.lib.format.write_array(file, X, version)
    np.testing.assert_array_equal(read(file.getvalue())["x"], X)


def test_a_zip_written_to_a_pipe():
    class Pipe(io.BytesIO):
        def seek(self, *where):
            raise OSError

    pipe = Pipe()
    np.savez(pipe, x=X)
    assert b"PK\x07\x08" in pipe.getvalue()
    np.testing.assert_array_equal(read(pipe.getvalue())["x"], X)


def test_columns_rename_reuse_and_ignore():
    found = read(npz(a=X, junk=np.array([{}])), {"x": "a", "grad_out": "a"})
    assert found["x"].tolist() == found["grad_out"].tolist() == X.tolist()


@pytest.mark.parametrize("dtype", [*NUMBERS, BOOL])
def test_what_is_written_is_read_by_numpy_and_by_us(dtype):
    tensors = {"x": X.astype(dtype_named(dtype)), "index": np.array(3), "grad_out": X[:0]}
    body = b"".join(npz_format.write(tensors))
    assert zipfile.ZipFile(io.BytesIO(body)).testzip() is None
    for name, tensor in tensors.items():
        assert np.load(io.BytesIO(body))[name].tobytes() == tensor.tobytes()
        np.testing.assert_array_equal(read(body)[name], tensor, strict=True)


def test_the_zip64_layout_is_read_by_numpy(monkeypatch):
    monkeypatch.setattr(npz_format, "_ZIP64_FROM", 0)
    body = b"".join(npz_format.write({"x": X, "index": X}))
    assert b"PK\x06\x06" in body
    np.testing.assert_array_equal(np.load(io.BytesIO(body))["index"], X)


@pytest.mark.parametrize("body", [npy(X), npz(x=X), npz(np.savez_compressed, x=X)], ids="abc")
def test_a_file_cut_anywhere(body):
    for length in range(1, len(body)):
        refusal(body[:length], "damaged_body")


def test_a_flipped_bit_fails_the_checksum():
    body = bytearray(npz(x=X))
    body[body.index(X.tobytes()) + 9] ^= 1
    refusal(body, "damaged_body", "CRC")


@pytest.mark.parametrize(
    "shape",
    [
        "(1000000000000,)",
        "(-1,)",
        f"(-0x{'f' * 5000},)",
        f"({2**70},)",
        f"(0, {2**62}, 9)",
        "(1.0,)",
        "f()",
        "(" * 999,
    ],
)
def test_a_header_that_lies(shape):
    file = with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}", bytes(4))
    for body in (file, zipped({"x.npy": file}), zipped({"x.npy": file}, zipfile.ZIP_DEFLATED)):
        refusal(body, "damaged_body")


def test_a_member_that_unpacks_to_more_than_it_claims():
    body = bytearray(zipped({"x.npy": npy(X) + bytes(10**8)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<L", body, body.rindex(b"PK\x01\x02") + 24, len(npy(X)))
    refusal(body, "damaged_body", "more than")


def test_members_that_overlap():
    body = bytearray(zipped({"x.npy": npy(X), "index.npy": npy(X)}))
    struct.pack_into("<L", body, body.rindex(b"PK\x01\x02") + 42, 0)
    refusal(body, "damaged_body", "overlap")


def test_too_many_members():
    refusal(zipped({f"{n:01000}.npy": b"" for n in range(4100)}), "unpacked_too_large", "members")


def test_a_zip_made_on_macos():
    body = zipped({"x.npy": npy(X), "__MACOSX/": b"", "__MACOSX/._x.npy": b"\0\5"})
    np.testing.assert_array_equal(read(body)["x"], X)


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L, 4L), }\n",
        '{"shape":(2,3,4,),"fortran_order":False,"descr":"<f4"}',
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3, 4)}".ljust(4086),
    ],
    ids=["python2", "reordered", "page-aligned"],
)
def test_headers_of_other_writers(text):
    file = with_header(text, X.tobytes())
    for body in (file, zipped({"x.npy": file}), zipped({"x.npy": file}, zipfile.ZIP_DEFLATED)):
        np.testing.assert_array_equal(read(body)["x"], X, strict=True)


def test_a_repeated_header_is_checked_against_each_member():
    refusal(zipped({"x.npy": npy(X), "index.npy": npy(X)[:-4]}), "damaged_body", "index")


def test_a_structured_array():
    refusal(npy(np.zeros(2, "f4,i4")), "invalid_dtype", "structured")


def test_other_zips():
    refusal(zipped({"notes.txt": b""}), "unsupported_format", "notes.txt")
    refusal(zipped({"x.npy": npy(X)}, zipfile.ZIP_BZIP2), "unsupported_format", "savez_compressed")


@pytest.mark.parametrize(
    "description", ["M8[s/0]", "<f16", "f4,f4", "(2,)f4", "U0", "U" + "9" * 30, ""]
)
def test_a_dtype_that_no_op_takes(description):
    refusal(
        with_header(f"{{'descr': '{description}', 'fortran_order': False, 'shape': (0,)}}"),
        "invalid_dtype",
    )

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from app.errors import Problem
from app.formats import reply, request
from app.formats.reply import Format, FormatPreference
from app.tensors import BOOL, NUMBERS, TensorSpec, dtype_named
from tests.formats.files import ANY_NAMES, assert_same, refused, unpack
from tests.support.bodies import LIMITS, read

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EVERY_DTYPE = {name: X[0].astype(dtype_named(name)) for name in (BOOL, *NUMBERS)}


def by_hand(header, data=b"", length=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode().ljust(length)
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def offsets(body):
    layout = request.outline(memoryview(body), ANY_NAMES, LIMITS).layout
    return layout and {name: offset for name, (_, offset) in layout.items()}


def test_every_dtype_from_pytorch_is_used_in_place():
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in EVERY_DTYPE}
    body = safetensors.torch.save(tensors, metadata={"format": "pt"})
    assert_same(unpack(body).tensors, EVERY_DTYPE)
    assert set(offsets(body)) == set(EVERY_DTYPE)
    for name, offset in offsets(body).items():
        assert body[offset:].startswith(EVERY_DTYPE[name].tobytes())


def test_scalars_and_empty_tensors():
    tensors = {"one": np.array(2.5), "none": X[:0], "other": X[:, :0], "x": X}
    assert_same(unpack(safetensors.numpy.save(tensors)).tensors, tensors)


# As the first bytes: an odd length, a pickle, JSON and gzip. The last is left to a worker.
@pytest.mark.parametrize("length", [101, 0x280, ord("{"), 0x8B1F, 1 << 21])
def test_a_header_of_any_length(length):
    body = by_hand({"x": entry(0, 24, X.shape)}, X.tobytes(), length)
    assert unpack(body).format is Format.SAFETENSORS
    assert_same(unpack(body).tensors, {"x": X})
    assert (offsets(body) is not None) == (length == 0x280)


def test_a_long_header_counts_as_memory():
    refused(by_hand({}, length=1 << 21), "result_too_large", "header", memory=1 << 22)


def test_a_dtype_that_no_op_takes_matters_only_if_it_is_taken():
    tensors = {"small": torch.zeros(2).to(torch.float8_e4m3fn), "x": torch.from_numpy(X)}
    body = safetensors.torch.save(tensors)
    refused(body, "invalid_dtype", "small", "F8_E4M3", "BF16")
    assert_same(read(body, {"x": "x"}), {"x": X})


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "'a' and 'b' overlap"),
        ({"a": entry(0, 4), "b": entry(0, 4)}, 4, "overlap"),
        ({"a": entry(4, 8)}, 8, "4 bytes before 'a'"),
        ({"a": entry(0, 4)}, 5, "after its last tensor"),
        ({"a": entry(0, 4, [10**12])}, 4, "data_offsets span 4"),
        ({"a": entry(0, 4 * 10**12, [10**12])}, 4, "cut short"),
        ({"a": entry(0, 0, [0, 2**62, 9])}, 0, "impossible shape"),
        ({"a": entry(4, 0)}, 4, "for 'a'"),
        ({"a": entry(-4, 0)}, 4, "for 'a'"),
        ({"a": entry(0, 4, [1.0])}, 4, "for 'a'"),
        ({"a": [1]}, 0, "for 'a'"),
        ('{"a": ' + "[" * 50_000, 0, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_header_that_lies(header, size, words):
    refused(by_hand(header, bytes(size)), "damaged_body", words)


def test_a_repeated_name():
    header = json.dumps({"a": entry(0, 4), "b": entry(4, 8)}).replace('"b"', '"a"')
    refused(by_hand(header, bytes(8)), "duplicate_tensor")


def test_a_file_cut_anywhere_after_its_length():
    body = safetensors.numpy.save({"x": X})
    for length in range(9, len(body)):
        refused(body[:length], "damaged_body", "cut short")


def test_what_is_written_is_read_by_pytorch_and_is_aligned():
    tensors = EVERY_DTYPE | {"one": np.array(2.5), "none": X[:0]}
    body = b"".join(reply.write(Format.SAFETENSORS, tensors))
    loaded = safetensors.torch.load(body)
    for name, tensor in tensors.items():
        assert loaded[name].dtype == getattr(torch, tensor.dtype.name)
        assert loaded[name].tolist() == tensor.tolist()
    assert set(offsets(body)) == set(tensors)


@pytest.mark.parametrize("results", [{"out_ids": np.array(["a"])}, {"__metadata__": X}])
def test_results_that_it_cannot_hold(results):
    specs = {name: TensorSpec.of(array) for name, array in results.items()}
    with pytest.raises(Problem, match=f"cannot hold {next(iter(results))}.*format=npz"):
        FormatPreference().choose(Format.SAFETENSORS, specs, shares_rows=False)

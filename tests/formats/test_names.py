"""Names in every format: batches, tensors to be stored, and replies with very many."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy

from app.errors import Problem
from app.formats import reply
from app.formats.common import Selection
from app.formats.reply import Format, FormatPreference
from app.memory import Memory
from app.tensors import TensorSpec
from tests.formats.files import assert_same, parquet, refused, unpack
from tests.support.bodies import arrow
from tests.support.server import npy, npz

GATHER = Selection(("x", "index"), ("x", "index"), frozenset({"index"}))
BATCH = {"0/x": np.ones((2, 3)), "1/x": np.zeros((2, 1)), "0/index": np.arange(2), "x": np.ones(2)}
NAMED = (Format.NPZ, Format.SAFETENSORS, Format.ARROW_BUNDLE, Format.JSON)


def body_of(chosen, tensors):
    if reply.is_rendered(chosen):
        return reply.render(chosen, tensors, {}, Memory(1 << 30))
    return b"".join(reply.write(chosen, tensors))


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "body",
    [
        npz(**BATCH),
        npz(np.savez_compressed, **BATCH),
        npz(**{name.replace("index", "arr_1"): tensor for name, tensor in BATCH.items()}),
        safetensors.numpy.save(BATCH),
        arrow(as_lists(BATCH)),
        arrow({name: [{"data": a.ravel(), "shape": a.shape}] for name, a in BATCH.items()}),
        parquet(as_lists(BATCH)),
        json.dumps(as_lists(BATCH)).encode(),
    ],
    ids=["npz", "deflated", "positional", "safetensors", "table", "bundle", "parquet", "json"],
)
def test_a_batch(body):
    assert_same(unpack(body, GATHER).tensors, BATCH)


def test_any_names():
    assert_same(unpack(b'{"index": [1]}').tensors, {"index": np.float64([1])})
    assert_same(unpack(npy(BATCH["x"])).tensors, {"value": BATCH["x"]})


@pytest.mark.parametrize("known", [None, ("grad_out",)])
def test_npy_when_no_input_is_open(known):
    refused(npy(BATCH["x"]), "unknown_tensor", "npy", "has none", selection=Selection((), known))


@pytest.mark.parametrize("chosen", [*NAMED, Format.ARROW])
def test_odd_names_and_arrays_that_are_read_only_or_strided(chosen):
    x = np.arange(8.0).reshape(4, 2)
    x.flags.writeable = False
    tensors = {"a.npy": x, "/-_./": x[:, 0], "../Z9": x[::-1], "data.pkl": np.broadcast_to(1.0, 4)}
    assert_same(unpack(body_of(chosen, tensors)).tensors, tensors)


@pytest.mark.parametrize("chosen", [Format.NPZ, Format.SAFETENSORS, Format.ARROW_BUNDLE])
def test_writers_copy_no_tensor(chosen):
    x = np.arange(1000.0)
    pieces = reply.write(chosen, {"x": x})
    assert any(np.shares_memory(np.frombuffer(piece, np.uint8), x) for piece in pieces)


@pytest.mark.parametrize("chosen", NAMED)
def test_a_reply_with_no_tensors(chosen):
    assert unpack(body_of(chosen, {})).tensors == {}


def test_an_npz_of_more_members_than_a_plain_zip_can_count():
    count = (1 << 16) + 1
    body = body_of(Format.NPZ, {f"{n}/out": np.array([n]) for n in range(count)})
    file = np.load(io.BytesIO(body))
    assert len(file) == count and file[f"{count - 1}/out"].tolist() == [count - 1]
    # Python's reader ignores the count that other readers go by.
    record = body.rindex(b"PK\x06\x06")
    assert int.from_bytes(body[record + 32 : record + 40], "little") == count


@pytest.mark.parametrize("chosen", NAMED)
def test_thousands_of_items_read_back(chosen):
    tensors = {f"{n}/x": np.full(n % 5 + 1, n / 2) for n in range(2000)}
    body = body_of(chosen, tensors)
    if chosen is Format.ARROW_BUNDLE:
        pa.ipc.open_stream(body).read_all().validate(full=True)
    assert as_lists(unpack(body, GATHER).tensors) == as_lists(tensors)


def test_items_of_other_lengths_get_a_bundle_or_a_short_refusal():
    results = {f"{n}/out": TensorSpec.of(np.zeros(n)) for n in range(1000)}
    assert (
        FormatPreference().choose(Format.ARROW, results, shares_rows=False) is Format.ARROW_BUNDLE
    )
    for named in (Format.ARROW, Format.NPY, Format.SCIPY):
        with pytest.raises(Problem, match="and 980 more"):
            FormatPreference(named).choose(Format.ARROW, results, shares_rows=False)

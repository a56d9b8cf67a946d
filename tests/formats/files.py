"""Files as the real libraries write them, and the server's two stages of reading one."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from app.errors import Problem
from app.formats import request
from app.formats.common import Selection
from app.memory import Memory
from tests.support.bodies import LIMITS

ANY_NAMES = Selection(("value",), None)


def unpack(body, selection=ANY_NAMES, memory=LIMITS.max_call_bytes):
    view = memoryview(bytearray(body))
    outline = pickle.loads(pickle.dumps(request.outline(view, selection, LIMITS)))
    unpacked = request.unpack(view.toreadonly(), outline, selection, LIMITS, Memory(memory))
    for tensor in unpacked.tensors.values():
        assert tensor.flags.c_contiguous and tensor.flags.aligned and tensor.dtype.isnative
    return unpacked


def refused(body, code, *words, **options):
    with pytest.raises(Problem) as raised:
        unpack(body, **options)
    assert raised.value.code == code, raised.value
    for word in words:
        assert word in raised.value.detail


def assert_same(found, expected):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)


def written(write, **options):
    file = io.BytesIO()
    write(file, **options)
    return file.getvalue()


def parquet(table, **options):
    return written(lambda file: pq.write_table(pa.table(table), file, **options))


def sparse_file(matrix, compressed=True):
    return written(scipy.sparse.save_npz, matrix=matrix, compressed=compressed)


def members_of(body):
    return dict(np.load(io.BytesIO(body)))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)

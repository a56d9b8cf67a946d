"""Reads a body in process, by the two stages that the server goes through."""

import io

import pyarrow as pa
import pytest

from app.errors import Problem
from app.formats import request
from app.formats.common import Selection
from app.memory import Memory
from app.settings import Limits
from app.tensors import TensorSpec, name_of

LIMITS = Limits(max_body_bytes=50_000_000, max_call_bytes=200_000_000)


def read(body, columns=None):
    selection = Selection(("x", "index"), ("x", "index", "grad_out"), frozenset({"index"}), columns)
    view = memoryview(bytearray(body))
    outline = request.outline(view, selection, LIMITS)
    _, tensors = request.unpack(view, outline, selection, LIMITS, Memory(LIMITS.max_call_bytes))
    for name, tensor in tensors.items():
        assert tensor.flags.c_contiguous and tensor.flags.aligned and tensor.dtype.isnative
        announced = (outline.specs or {}).get(name, TensorSpec.of(tensor))
        assert (name_of(announced.dtype), announced.shape) == (name_of(tensor.dtype), tensor.shape)
    return tensors


def refusal(body, code, *words, columns=None):
    with pytest.raises(Problem) as raised:
        read(body, columns)
    assert raised.value.code == code, raised.value
    for word in words:
        assert word in raised.value.detail


def arrow(table, new=pa.ipc.new_stream, compression=None, batch_rows=None):
    table, sink = pa.table(table), io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, batch_rows)
    return sink.getvalue()

import gzip
import io
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.formats import request
from app.formats.common import Selection
from app.kernels.interface import Cancelled
from app.memory import Memory
from app.settings import Limits
from tests.support.server import npz


def test_unpacking_stops_at_a_cancel():
    """Each reader is cancelled once it has begun, and must look at that again before its end."""
    x = np.zeros(1 << 21)
    table, parquet, arrow = pa.table({"x": x}), io.BytesIO(), io.BytesIO()
    pq.write_table(table, parquet, row_group_size=len(x) // 8)
    with pa.ipc.new_stream(arrow, table.schema) as writer:
        writer.write_table(table, max_chunksize=len(x) // 8)
    deflated, gzipped = npz(np.savez_compressed, x=x), gzip.compress(npz(x=x), 1)
    for body in (deflated, gzipped, parquet.getvalue(), arrow.getvalue()):
        view, selection, memory = (
            memoryview(bytearray(body)),
            Selection(("x",), None),
            Memory(1 << 30),
        )
        memory.stop_if_cancelled = Mock(side_effect=[None] * 5 + [Cancelled])
        outline = request.outline(view, selection, Limits())
        with pytest.raises(Cancelled):
            request.unpack(view, outline, selection, Limits(), memory)

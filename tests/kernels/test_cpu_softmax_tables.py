"""The choice of tables for a softmax over unsorted keys changes no result."""

import numpy as np
import pytest

from tests.support.reference import compare_with_reference
from tests.support.sampling import Draw, Sample


@pytest.mark.parametrize(
    ("seed", "dtype", "count", "keys"),
    [
        *((seed, dtype, 140_003, 9000) for seed in range(4) for dtype in ("float32", "bfloat16")),
        (2, "float32", 1_100_003, 135_000),
    ],
)
def test_softmax_over_unsorted_keys_by_tables(seed, dtype, count, keys):
    draw = Draw(seed, dtype, wild=seed > 1)
    columns = 1000 + (keys * draw.rng.random(count) ** 4).astype(np.int64)
    shape = np.array([count, 1000 + keys])
    tensors = {"indices": np.stack([np.arange(count), columns]), "shape": shape}
    op = ("sparse_softmax", "sparse_log_softmax")[seed % 2]
    tensors |= {"values": draw.values((count,)), "grad_out": draw.rng.standard_normal(count)}
    sample = Sample(op, tensors, {"axis": 0, "masked": draw.pick("nan", "zero")})
    tensors["out"] = compare_with_reference(sample, "cpu")["out"]
    del tensors["values"]
    compare_with_reference(Sample(f"{op}_backward", tensors, sample.params), "cpu")

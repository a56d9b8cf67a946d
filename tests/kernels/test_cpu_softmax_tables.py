"""The choice of tables for a softmax over unsorted keys changes no result."""

import numpy as np
import pytest

from tests.support.reference import compare_with_reference
from tests.support.sampling import Draw, Sample


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(4))
def test_softmax_over_unsorted_keys_by_tables(seed, dtype):
    draw, count = Draw(seed, dtype, wild=seed > 1), 140_003
    columns = 1000 + (9000 * draw.rng.random(count) ** 4).astype(np.int64)
    tensors = {"indices": np.stack([np.arange(count), columns]), "shape": np.array([count, 10_000])}
    op = ("sparse_softmax", "sparse_log_softmax")[seed % 2]
    tensors |= {"values": draw.values((count,)), "grad_out": draw.rng.standard_normal(count)}
    sample = Sample(op, tensors, {"axis": 0, "masked": draw.pick("nan", "zero")})
    tensors["out"] = compare_with_reference(sample, "cpu")["out"]
    del tensors["values"]
    compare_with_reference(Sample(f"{op}_backward", tensors, sample.params), "cpu")

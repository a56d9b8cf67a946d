"""The fused message-passing op on the CUDA back end."""

import pytest

from app.tensors import FLOATS
from tests.support.gpu import GPU
from tests.support.messages import compare_with_unfused, draw_graph
from tests.support.samples import Draw


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_graphs(dtype):
    for seed in range(20):
        compare_with_unfused(draw_graph(Draw(seed, dtype, wild=seed % 3 == 0)), GPU)


@pytest.mark.parametrize("seed", range(3))
def test_segments_that_span_several_levels_of_the_fold(seed):
    compare_with_unfused(draw_graph(Draw(seed, "float32"), 3000, (2, 3)), GPU)

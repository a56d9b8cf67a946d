import pytest

from tests.support.gpu import GPU
from tests.support.segments import assert_exactly_the_reference, leaders, products


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("lengths", "depth", "width"),
    [([0, 1, 63, 65, 0], 67, 70), ([1024, 0, 3, 2200, 900], 3, 2), ([1030, 1000], 2, 1)],
)
def test_products(lengths, depth, width, shuffled):
    assert_exactly_the_reference(products(lengths, depth, width, "float32", shuffled), GPU)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("k", "width"), [(1, 1), (8, 1), (9, 1), (1, 3)])
def test_leaders(k, width, shuffled):
    assert_exactly_the_reference(leaders([0, 1, 8, 9, 3000, 2, 0], k, width, shuffled), GPU)

import pytest

from tests.support.segments import assert_exactly_the_reference, leaders, products


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("lengths", "depth", "width"),
    [([0, 1, 5, 6, 7, 0, 25, 97, 300, 0], 131, 270), ([3, 9000, 4096, 4097], 13, 16), ([50], 1, 1)],
)
def test_products(lengths, depth, width, dtype, shuffled):
    assert_exactly_the_reference(products(lengths, depth, width, dtype, shuffled), "cpu")


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("k", "width"), [(1, 1), (32, 1), (33, 1), (500, 1), (1, 19)])
def test_leaders(k, width, shuffled):
    lengths = [0, 1, 32, 33, 140_000 // width, 2, 65_537 // width, 0]
    assert_exactly_the_reference(leaders(lengths, k, width, shuffled), "cpu")

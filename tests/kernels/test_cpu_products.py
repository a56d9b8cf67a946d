"""The generated matrix product, on sizes around each border of its tiles, runs and blocks."""

import itertools

import numpy as np
import pytest

from app.cache import WeighedCache
from app.kernels import Resources, open_backend
from app.kernels.cpu import team
from app.kernels.llvm import jit
from app.memory import Memory
from tests.support.compute import fenced

# Stacked matrices, rows, terms and columns.
SIZES = [
    *((1, 13 + n % 7, 1 + 5 * n % 37, n) for n in range(13, 82)),
    (1, 1, 1, 1), (1, 49, 129, 257), (1, 97, 128, 256), (1, 1601, 260, 530), (1, 20, 90_001, 17),
    (1, 30_000, 1, 3), (1, 3, 700, 3000), (1, 1, 900_000, 1), (1, 40_000, 33, 2),
    (3000, 13, 2, 14), (2, 14, 60_000, 15), (5, 100, 300, 270), (3000, 2, 5, 1),
]  # fmt: skip
FLIPS = list(itertools.product([False, True], repeat=2))


def operand(values, dtype, flip):
    stored = values.mT if flip else values
    array = fenced(stored.shape, np.dtype(dtype))
    array[...] = stored
    return array.mT if flip else array


def multiplied(a, b, threads=2):
    out = fenced((*a.shape[:-1], b.shape[-1]), a.dtype)
    open_backend("cpu", Resources(Memory(1 << 30), threads)).matmul(a, b, out)
    return out


@pytest.fixture(params=[False, True], ids=["narrow tiles", "wide tiles"])
def tiles(request, monkeypatch):
    """Each machine runs both shapes of tile, though it would choose only one."""
    monkeypatch.setattr(jit, "has_feature", lambda name: request.param)
    monkeypatch.setattr(team, "_GENERATED", WeighedCache(100))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
def test_products_of_small_integers_are_exact(tiles, dtype, flip_a, flip_b):
    rng = np.random.default_rng(0)
    for count, rows, terms, columns in SIZES:
        stack = (count,) if count > 1 else ()
        a, b = (
            rng.integers(-3, 4, (*stack, *shape)).astype(float)
            for shape in ((rows, terms), (terms, columns))
        )
        found = multiplied(operand(a, dtype, flip_a), operand(b, dtype, flip_b))
        assert np.array_equal(found, a @ b), (count, rows, terms, columns)


@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
def test_an_infinity_stays_in_its_row_and_column(tiles, flip_a, flip_b):
    a, b = np.ones((19, 130)), np.ones((130, 21))
    a[-1, -1], b[0, -1] = np.inf, -np.inf
    expected = np.full((19, 21), 130.0)
    expected[-1], expected[:, -1], expected[-1, -1] = np.inf, -np.inf, np.nan
    found = multiplied(operand(a, "float32", flip_a), operand(b, "float32", flip_b))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1700, 300, 290), (40, 70_000, 33)])
def test_the_bits_depend_on_neither_threads_nor_layout(rows, terms, columns):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((rows, terms)), rng.standard_normal((terms, columns))
    first, *others = (
        multiplied(operand(a, "float32", flip_a), operand(b, "float32", flip_b), threads)
        for threads, (flip_a, flip_b) in zip((1, 2, 5, 3), FLIPS, strict=True)
    )
    np.testing.assert_allclose(first, a @ b, rtol=0, atol=2e-6 * terms**0.5)
    assert all(np.array_equal(first, each) for each in others)

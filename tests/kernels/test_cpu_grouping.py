"""The grouping kernels at the borders of their chunks, which random sizes seldom meet."""

import numpy as np
import pytest

from app.kernels import Resources
from app.kernels.cpu import grouping
from app.kernels.cpu.scanning import scan
from app.kernels.cpu.team import CHUNK, Team
from tests.support.compute import FencedMemory

COUNTS = [1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK]


def team():
    return Team(Resources(FencedMemory(1 << 30), 2))


@pytest.mark.parametrize("groups", [1, 7, 3 * CHUNK])
@pytest.mark.parametrize("count", [0, *COUNTS])
def test_the_offsets_of_sorted_ids(count, groups):
    ids = np.sort(np.random.default_rng(0).integers(0, groups, count))
    offsets, order = grouping.by_index(team(), ids, groups + 2, padded=False)
    assert order is None
    assert np.array_equal(offsets, np.searchsorted(ids, np.arange(groups + 3)))


@pytest.mark.parametrize("spread", [1, 50, 1 << 40])
@pytest.mark.parametrize("count", COUNTS)
def test_a_scan_finds_runs_repeats_and_bounds(count, spread):
    keys = np.random.default_rng(0).integers(-spread, spread, (2, count))
    keys = np.ascontiguousarray(keys[:, np.lexsort(keys[::-1])])
    found = scan(team(), keys, None, leading=1)
    assert np.array_equal(found.offsets, [*np.unique(keys[0], return_index=True)[1], count])
    assert found.repeats == (keys[:, 1:] == keys[:, :-1]).all(axis=0).any()
    assert found.bounds == [(key.min(), key.max()) for key in keys]


@pytest.mark.parametrize("place", [1, CHUNK, 2 * CHUNK - 1])
def test_a_scan_sees_a_single_descent(place):
    keys = np.stack([np.zeros(2 * CHUNK, np.int64), np.arange(2 * CHUNK)])
    keys[1, place] -= 2
    assert scan(team(), keys, None, leading=1) is None

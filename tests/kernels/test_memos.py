"""What is derived from a watched index is found again, and never when it is stale."""

import mmap
from unittest.mock import patch

import numpy as np
import pytest

from app.kernels.cpu import grouping
from app.kernels.memos import Memos
from tests.support import memos as checks

KIB = 1024


def is_known(memos, array, tag="tag", size=0):
    """Whether there was a memo. Afterwards there is one of this size, if there can be."""
    derived = []
    memos.recall(array, tag, lambda: derived.append(1) or np.zeros(size, np.uint8))
    return not derived


@pytest.mark.parametrize("name", checks.SORTING)
def test_only_the_first_call_sorts(name):
    with patch.object(grouping, "_counting_sort", wraps=grouping._counting_sort) as sorts:
        checks.check_that_only_the_first_call_sorts(name, "cpu", sorts)


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_gradients_leave_the_values_unread(reduce, width):
    def unreadable(backend, shape):
        return np.ndarray(shape, np.float32, mmap.mmap(-1, mmap.PAGESIZE, prot=0))

    checks.check_that_gradients_leave_the_values_unread(reduce, width, "cpu", unreadable)


def test_views_share_a_memo_only_if_they_have_the_same_elements():
    memos, index = Memos(99 * KIB), np.arange(12)
    memos.watch("index", index[:8])
    assert not is_known(memos, index[:4]) and is_known(memos, index[:4].reshape(2, 2))
    for other in (index[4:8], index[:3], index[:4].view(np.uint64)):
        assert not is_known(memos, other) and is_known(memos, other)
    for unwatched in (index[:8:2], index[6:], index[:4].copy()):
        assert not is_known(memos, unwatched) and not is_known(memos, unwatched)
    assert not is_known(memos, index[:4], "another tag")


def test_the_default_keeps_nothing():
    memos, index = Memos(), np.arange(4)
    memos.watch("index", index)
    assert not is_known(memos, index) and not is_known(memos, index)


def test_memos_follow_their_key_to_a_new_address():
    memos, old, new = Memos(99 * KIB), np.arange(4), np.arange(4)
    memos.watch("index", old)
    is_known(memos, old)
    memos.watch("index", new)
    assert is_known(memos, new) and not is_known(memos, old)


def test_a_watch_ends_with_the_array_that_it_was_given():
    memos, memory = Memos(99 * KIB), bytearray(32)
    index = np.frombuffer(memory, np.int64)
    memos.watch("index", index)
    is_known(memos, index)
    del index
    assert not is_known(memos, np.frombuffer(memory, np.int64))


def test_a_second_short_watch_takes_no_memo_with_it():
    memos, index = Memos(99 * KIB), np.arange(4)
    memos.watch("resident", index)
    memos.watch("call", index)
    is_known(memos, index)
    memos.forget("call")
    assert is_known(memos, index)
    memos.clear()
    assert not is_known(memos, index) and memos.used_bytes == 0


def test_the_least_recently_used_go_first():
    memos, index = Memos(99 * KIB), np.arange(4)
    memos.watch("index", index)
    for tag in "abac":
        is_known(memos, index, tag, 40 * KIB)
    is_known(memos, index, "too large", 100 * KIB)
    assert [is_known(memos, index, tag) for tag in "acb"] == [True, True, False]


def test_a_derived_index_is_read_only_and_takes_its_own_memos_with_it():
    memos, index = Memos(99 * KIB), np.arange(4)
    memos.watch("index", index)
    derived = memos.recall(index, "copy", index.copy, is_index=True)
    assert not derived.flags.writeable
    assert not is_known(memos, derived) and is_known(memos, derived)
    memos.forget("index")
    assert not is_known(memos, derived) and memos.used_bytes == 0


@pytest.mark.parametrize("forgotten", [0, 1])
def test_a_memo_of_two_arrays_goes_with_either(forgotten):
    memos, pair = Memos(99 * KIB), (np.arange(4), np.arange(4))

    def total():
        return memos.recall(pair[0], "sum", lambda: pair[0] + pair[1], also=pair[1:])

    for key, array in enumerate(pair):
        memos.watch(key, array)
    assert total() is total()
    memos.forget(forgotten)
    assert memos.used_bytes == 0
    pair[forgotten][:] = 0
    memos.watch(forgotten, pair[forgotten])
    assert total().tolist() == [0, 1, 2, 3]

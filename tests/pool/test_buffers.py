import os
from pathlib import Path

import pytest

from app.errors import Code, Problem
from app.pool.buffers import BufferPool, Lease
from app.pool.shared_memory import SharedBuffer, anonymous_file

MIB = 1 << 20


def leased(buffer_pool, size, tight=False):
    return Lease(buffer_pool, buffer_pool.quota, size, tight)


def used(buffer_pool, size):
    with leased(buffer_pool, size) as lease:
        lease.resize(size)
        lease.view()[-1] = 1
        return lease.buffer


def test_the_smallest_buffer_that_fits_is_reused():
    buffer_pool = BufferPool(100 * MIB)
    small, large = used(buffer_pool, MIB), used(buffer_pool, 8 * MIB)
    assert small is not large
    assert used(buffer_pool, 100) is small
    assert used(buffer_pool, 2 * MIB) is large


def test_a_small_tensor_that_is_kept_does_not_tie_up_a_large_buffer():
    buffer_pool = BufferPool(100 * MIB)
    large = used(buffer_pool, 8 * MIB)
    assert leased(buffer_pool, MIB, tight=True).buffer is not large
    assert leased(buffer_pool, 7 * MIB, tight=True).buffer is large


def test_a_buffer_returns_only_with_its_last_holder():
    buffer_pool = BufferPool(100 * MIB)
    with leased(buffer_pool, 0) as lease:
        held, buffer = lease.hold(), lease.buffer
    assert leased(buffer_pool, 0).buffer is not buffer
    held.release()
    assert leased(buffer_pool, 0).buffer is buffer


def test_idle_buffers_make_way_and_leased_ones_do_not():
    buffer_pool = BufferPool(10 * MIB)
    idle = used(buffer_pool, 4 * MIB)
    leased(buffer_pool, 8 * MIB).resize(8 * MIB)
    assert idle.discarded
    with pytest.raises(Problem) as refusal:
        leased(buffer_pool, 4 * MIB).resize(4 * MIB)
    assert refusal.value.code == Code.MEMORY_FULL


def test_discarding_frees_the_pages_that_a_worker_still_maps():
    buffer_pool = BufferPool(100 * MIB)
    workers_copy = os.dup(used(buffer_pool, 8 * MIB).fd)
    assert os.fstat(workers_copy).st_blocks > 0
    buffer_pool.discard_unneeded(idle_seconds=0)
    assert os.fstat(workers_copy).st_blocks == 0
    os.close(workers_copy)


def test_a_buffer_keeps_its_bytes_while_it_grows_into_huge_pages():
    ours = SharedBuffer(anonymous_file())
    theirs, views, written = SharedBuffer(os.dup(ours.fd)), [], b""
    for size in (100, MIB + 1, 3 * MIB, 9 * MIB + 5, 11 * MIB, 40 * MIB):
        views.append(ours.view(size))
        views[-1][len(written) :] = more = os.urandom(size - len(written))
        written += more
        assert theirs.view(size) == written
    theirs.view(1)[0] = written[0] ^ 1
    assert [view[0] for view in views] == [written[0] ^ 1] * len(views)
    ours.close()
    theirs.close()


def test_a_large_mapping_goes_with_its_last_view():
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sum(f" {inode} " in line and "memfd:gradwire" in line for line in lines)

    buffer = SharedBuffer(anonymous_file())
    inode, view = os.fstat(buffer.fd).st_ino, buffer.view(20 * MIB)
    buffer.close()
    view[-1] = 1
    assert mappings() == 1
    del view
    assert mappings() == 0

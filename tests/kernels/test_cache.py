"""The cache of compiled kernels: damage, read-only folders, several processes, and its bound."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest
from numba.core.event import install_recorder

from app.kernels.cache import KernelCache, hash_of_sources
from app.kernels.cpu.lang import cache as numba_cache
from app.kernels.cpu.lang.kernel import _KERNELS, Indices, Kernel
from app.kernels.cpu.scatter import rows
from tests.support import ROOT

DAMAGE = {
    "flipped": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "empty": lambda data: b"",
}


@pytest.fixture
def store(monkeypatch):
    # Not under `tmp_path`, which the user of `read_only` may not enter.
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        monkeypatch.setenv("NUMBA_CACHE_DIR", root)
        yield KernelCache("test", max_bytes=1 << 20)


@contextmanager
def read_only(folder):
    """Root may write anywhere, so it acts as nobody meanwhile."""
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


def nothing(work: Indices) -> None:
    pass


def compilations():
    """Of one kernel, as a new worker would get it."""
    fresh = Kernel(nothing, 8)
    _KERNELS.remove(fresh)
    with install_recorder("numba:compile") as events:
        fresh.compile("int64")
    return len(events.buffer) // 2


def test_a_kernel_is_compiled_once_and_again_only_if_its_file_is_damaged(store, monkeypatch):
    monkeypatch.setattr(numba_cache, "STORE", store)
    assert [compilations(), compilations()] == [1, 0]
    (path,) = store.folder.glob("*.kernel")
    for damage in DAMAGE.values():
        path.write_bytes(damage(path.read_bytes()))
        assert [compilations(), compilations()] == [1, 0]
    with read_only(store.folder):
        assert compilations() == 0


def test_one_kernels_file_does_not_pass_for_anothers(store):
    store.save("a", b"first")
    (first,) = store.folder.iterdir()
    store.save("b", b"second")
    (second,) = set(store.folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert (store.load("a"), store.load("b")) == (b"first", None)


def test_a_read_only_folder_is_read_and_left_as_it_is(store, caplog):
    store.save("warm", b"stored")
    before = list(store.folder.iterdir())
    with read_only(store.folder):
        found = [store.load_or_compile(key, lambda: b"new") for key in ("warm", "cold", "other")]
    assert found == [b"stored", b"new", b"new"]
    assert list(store.folder.iterdir()) == before
    assert caplog.text.count("cannot be written") == 1


def test_the_least_recently_used_files_go_first(store):
    for key in "abc":
        store.save(key, bytes(300_000))
        for path in store.folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert store.load("a")
    store.save("d", bytes(300_000))
    assert [key for key in "abcd" if store.load(key)] == ["a", "c", "d"]


def test_processes_that_miss_together_compile_once(store):
    script = """
import time
from app.kernels.cache import KernelCache
def slowly():
    print("compiled")
    time.sleep(0.3)
    return b"code"
assert KernelCache("test").load_or_compile("key", slowly) == b"code"
"""
    command = [sys.executable, "-c", script]
    both = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(each.communicate()[0] for each in both) == [b"", b"compiled\n"]
    assert [each.returncode for each in both] == [0, 0]


def test_the_hash_follows_each_source(tmp_path):
    files = [tmp_path / "a.py", tmp_path / "b.py"]
    hashes = set()
    for texts in (("xy", ""), ("x", "y"), ("x", "z")):
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        hashes.add(hash_of_sources(files))
    assert len(hashes) == 3


def test_a_key_follows_what_a_kernel_calls_and_reads_and_nothing_else():
    files, constants = numba_cache.ingredients(rows._fold_rows(1)._function)
    cpu = ROOT / "app/kernels/cpu"
    assert {cpu / "scatter/rows.py", cpu / "scatter/reducer.py", cpu / "schedule.py"} <= files
    assert files.isdisjoint({cpu / "team.py", cpu / "gather.py", cpu.parent / "interface.py"})
    # Only a helper reads this one.
    assert "app.kernels.cpu.scatter.reducer.SPLIT_TIES = 16" in constants


def test_the_constants_in_a_key_are_spelled_whole_and_the_same_in_each_process():
    for kernel in _KERNELS:
        for constant in numba_cache.ingredients(kernel._function)[1]:
            assert " at 0x" not in constant and "..." not in constant

"""Compiled kernels on disk, as bytes under a key.

The cache only saves time, so no fault of its own fails a call: a file that is damaged or cannot be
read is a miss, and what cannot be written is compiled again by the next process.
"""

import fcntl
import hashlib
import logging
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Of each kind of kernel.
MAX_BYTES = 256 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A file takes whole blocks, which also bounds the number of tiny ones.
_BLOCK_BYTES = 4096
_LISTINGS_TO_FILL = 256

_log = logging.getLogger(__name__)


def hash_of_sources(sources: Iterable[Path]) -> str:
    """For a key. It does not depend on where the package is installed."""
    digests = (hashlib.sha256(source.read_bytes()).digest() for source in sorted(sources))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or Path(user_cache, "gradwire"))


def _checksum(key: str, data: bytes) -> bytes:
    """It covers the key, so one kernel's file cannot pass for another's."""
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + data).digest()


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


class KernelCache:
    """One kind of kernel, in a folder that any number of processes may share.

    A key must name all that its bytes depend on: the source, the compiler and the processor.
    Past `max_bytes`, the files that were used longest ago are removed.
    """

    def __init__(self, kind: str, max_bytes: int = MAX_BYTES) -> None:
        self.folder = _root() / f"{kind}-kernels"
        self._max_bytes = max_bytes
        self._warned = False
        # Listing a full folder takes longer than compiling a kernel. So each listing leaves this
        # much room, and the next is due when this process has filled it.
        self._slack = max_bytes // _LISTINGS_TO_FILL // _BLOCK_BYTES * _BLOCK_BYTES
        self._room = 0

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"

    def load(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, data):
            _log.warning("%s is damaged, so that kernel is compiled again", path)
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def save(self, key: str, data: bytes) -> None:
        # Renamed into place, so that a reader sees all of it or nothing. It bears the usual
        # suffix, so that it is evicted in its turn if this process is killed before that.
        unfinished = self.folder / f"unfinished-{secrets.token_hex(8)}.kernel"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(_checksum(key, data) + data)
            unfinished.replace(self._path(key))
            self._room -= _on_disk(_CHECKSUM_BYTES + len(data))
            if self._room < 0:
                self._evict()
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            if not self._warned:
                self._warned = True
                _log.warning(
                    "%s cannot be written (%s), so each worker compiles the kernels that it lacks: "
                    "set NUMBA_CACHE_DIR to a folder that can",
                    self.folder,
                    error.strerror,
                )

    def load_or_compile(self, key: str, compile_it: Callable[[], bytes]) -> bytes:
        """Of several processes that miss together, one compiles and the others wait for it."""
        if (data := self.load(key)) is None:
            with self.locked(key):
                if (data := self.load(key)) is None:
                    self.save(key, data := compile_it())
        return data

    @contextmanager
    def locked(self, key: str, wait: bool = True) -> Iterator[None]:
        """One process at a time for each key; without `wait`, raises `BlockingIOError`.

        This only spares work, so where no lock can be had the block runs without one.
        """
        with ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context(open(self.folder / "lock", "a"))
                # Each key has a byte of the one file, which stays empty.
                byte = int(self._path(key).stem[:15], 16)
                fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
            except BlockingIOError:
                raise
            except OSError:
                pass
            yield

    def _evict(self) -> None:
        found = []
        for path in self.folder.glob("*.kernel"):
            # Another process may be evicting too.
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
        room, self._room = self._max_bytes - self._slack, self._slack
        for _, size, path in sorted(found, reverse=True):
            room -= _on_disk(size)
            if room < 0:
                path.unlink(missing_ok=True)

"""Where compiled kernels are kept."""

import atexit
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


def cache_folder(kind: str, compiler: str, sources: Iterable[Path]) -> Path:
    """A folder for this very compiler and source, so that nothing in it can be stale."""
    digest = hashlib.sha256(compiler.encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(user_cache, "gradwire"))
    folder = root / f"{kind}-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logging.getLogger(__name__).warning(
            "kernels are compiled anew at each start, as %s cannot be written (%s): "
            "set NUMBA_CACHE_DIR to a folder that can",
            root,
            error.strerror,
        )
        folder = Path(tempfile.mkdtemp(prefix="gradwire-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder

"""From source to a cubin file, with NVRTC. It needs no GPU.

CuPy's own compile step is not used, because it flushes subnormal numbers to zero.
"""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

from cupy_backends.cuda.libs import nvrtc

from app.kernels.cache import cache_folder
from app.kernels.cuda.modules import Module

SOURCES = Path(__file__).parent / "source"


def compile_module(module: Module, architecture: str) -> bytes:
    """`architecture` is a compute capability, such as 90."""
    program = nvrtc.createProgram((SOURCES / module.source).read_text(), module.source, [], [])
    try:
        options = [f"-arch=sm_{architecture}", "--std=c++17", f"-I{SOURCES}", *module.macros]
        nvrtc.compileProgram(program, options)
        # CuPy drops the last byte, taking it for the end of a string, but the file needs it.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError:
        raise RuntimeError(f"{module} does not compile:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


@cache
def _folder() -> Path:
    return cache_folder("cuda", repr(nvrtc.getVersion()), [Path(__file__), *SOURCES.iterdir()])


def cubin_file(module: Module, architecture: str) -> Path:
    name = hashlib.sha256(repr((module, architecture)).encode()).hexdigest()[:16]
    path = _folder() / f"{Path(module.source).stem}-{name}.cubin"
    if not path.exists():
        cubin = compile_module(module, architecture)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, as the workers of several GPUs compile at once.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(cubin)
        os.replace(file.name, path)
    return path

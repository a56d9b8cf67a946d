"""From source to a cubin, with NVRTC. It needs no GPU.

CuPy's own compile step is not used, because it flushes subnormal numbers to zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from app.kernels.cache import KernelCache, hash_of_sources
from app.kernels.cuda.library import nvrtc
from app.kernels.cuda.modules import Module

SOURCES = Path(__file__).parent / "source"

_STORE = KernelCache("cuda")


def text_of(module: Module) -> str:
    return module.text or (SOURCES / module.source).read_text()


@contextmanager
def compiled(module: Module, architecture: str, *extra: str) -> Iterator[int]:
    """Gives NVRTC's program. `architecture` is a compute capability, such as 90."""
    program = nvrtc.createProgram(text_of(module), module.source, [], [])
    try:
        options = [f"-arch=sm_{architecture}", "--std=c++17", f"-I{SOURCES}", *module.macros]
        nvrtc.compileProgram(program, [*options, *extra])
        yield program
    except nvrtc.NVRTCError:
        raise RuntimeError(f"{module} does not compile:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def cubin_in(program: int) -> bytes:
    # CuPy drops the last byte, taking it for the end of a string, but the cubin needs it.
    return bytes(nvrtc.getCUBIN(program)) + b"\0"


def compile_module(module: Module, architecture: str) -> bytes:
    with compiled(module, architecture) as program:
        return cubin_in(program)


@cache
def _toolchain() -> tuple[object, str]:
    return nvrtc.getVersion(), hash_of_sources([Path(__file__), *SOURCES.iterdir()])


def cubin_of(module: Module, architecture: str) -> bytes:
    """From the cache, if it is there."""
    key = repr((_toolchain(), module, architecture))
    return _STORE.load_or_compile(key, lambda: compile_module(module, architecture))

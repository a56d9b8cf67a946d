"""From source to a cubin, with NVRTC. It needs no GPU.

CuPy's own compile step is not used, because it flushes subnormal numbers to zero.
"""

from functools import cache
from pathlib import Path

from cupy_backends.cuda.libs import nvrtc

from app.kernels.cache import KernelCache, hash_of_sources
from app.kernels.cuda.modules import Module

SOURCES = Path(__file__).parent / "source"

_STORE = KernelCache("cuda")


def compile_module(module: Module, architecture: str) -> bytes:
    """`architecture` is a compute capability, such as 90."""
    text = module.text or (SOURCES / module.source).read_text()
    program = nvrtc.createProgram(text, module.source, [], [])
    try:
        options = [f"-arch=sm_{architecture}", "--std=c++17", f"-I{SOURCES}", *module.macros]
        nvrtc.compileProgram(program, options)
        # CuPy drops the last byte, taking it for the end of a string, but the cubin needs it.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError:
        raise RuntimeError(f"{module} does not compile:\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


@cache
def _toolchain() -> tuple[object, str]:
    return nvrtc.getVersion(), hash_of_sources([Path(__file__), *SOURCES.iterdir()])


def cubin_of(module: Module, architecture: str) -> bytes:
    """From the cache, if it is there."""
    key = repr((_toolchain(), module, architecture))
    return _STORE.load_or_compile(key, lambda: compile_module(module, architecture))

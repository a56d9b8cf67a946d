"""What real NVRTC and CuPy can show with no GPU. Run in processes that have no emulator."""

import subprocess
import sys

import pytest

from tests.support import ROOT

_COMPILE_ALL = """
import struct, sys
from concurrent.futures import ThreadPoolExecutor
from app.kernels.cuda import compiling, modules
every = sorted(modules.everything())
if sys.argv[2] != "all":
    # One module of each file, a sample of the rest, and for sm_90 all that float32 needs.
    usual = modules.for_dtype("float32") if sys.argv[1] == "90" else ()
    one_of_each = {module.source: module for module in every}.values()
    every = {*one_of_each, *every[int(sys.argv[2]) :: 16], *usual}
with ThreadPoolExecutor() as team:
    cubins = list(team.map(lambda module: compiling.compile_module(module, sys.argv[1]), every))
for cubin in cubins:
    magic, headers, size, count = struct.unpack_from("<4s28xQ14xHH", cubin)
    assert magic == b"\\x7fELF" and headers + size * count <= len(cubin)
assert {module.source for module in every} == {path.name for path in compiling.SOURCES.glob("*.cu")}
"""

_LOOK_UP = """
import functools, pathlib, re, cupy
text = "".join(path.read_text() for path in pathlib.Path("app/kernels/cuda").glob("*.py"))
names = set(re.findall(r"\\bcupy\\.([\\w.]+)", text))
names |= {f"cuda.runtime.{name}" for name in re.findall(r"\\bruntime\\.(\\w+)", text)}
assert len(names) > 10 and not hasattr(cupy, "EMULATED")
for name in names:
    functools.reduce(getattr, name.split("."), cupy)
"""


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("architecture", "first"), [("80", "0"), ("90", "4")])
def test_nvrtc_compiles_every_module(architecture, first, pytestconfig):
    python(_COMPILE_ALL, architecture, "all" if pytestconfig.getoption("--all-ops") else first)


def test_cupy_has_every_name_that_is_used():
    python(_LOOK_UP)

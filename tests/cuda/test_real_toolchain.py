"""What real NVRTC and CuPy can show with no GPU. Run in processes that have no emulator."""

import re
import struct
import subprocess
import sys

import pytest

from app.kernels.cuda import modules
from tests.cuda.usage import usage_of
from tests.support import ROOT

# The constant of a float64 exponential: log2(e).
_FLOAT64_EXP = "0d3FF71547652B82FE"

_LOOK_UP = """
import functools, pathlib, re, cupy
text = "".join(path.read_text() for path in pathlib.Path("app/kernels/cuda").glob("*.py"))
names = set(re.findall(r"\\bcupy\\.([\\w.]+)", text))
names |= {f"cuda.runtime.{name}" for name in re.findall(r"\\bruntime\\.(\\w+)", text)}
names |= {f"cuda.runtime.CUDA_R_{name}" for name in ("16F", "16BF", "32F", "64F")}
assert len(names) > 10 and not hasattr(cupy, "EMULATED")
for name in names:
    functools.reduce(getattr, name.split("."), cupy)
"""


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_nvrtc_compiles_every_module_within_its_bounds(architecture, pytestconfig):
    usual, every = set(modules.for_dtype("float32")), sorted(modules.everything())
    if not pytestconfig.getoption("--all-ops"):
        # One module of each file, and for sm_90 the forms of softmax that are short of registers.
        one_of_each = {module.source: module for module in sorted(usual)}.values()
        tight = (m for m in usual if "-DFORM=9" in m.macros)
        every = {*one_of_each, *tight} if architecture == "90" else {*every[::100]}
    for module, (cubin, ptx, kernels) in usage_of(every, architecture).items():
        magic, headers, size, count = struct.unpack_from("<4s28xQ14xHH", cubin)
        assert magic == b"\x7fELF" and headers + size * count <= len(cubin)
        assert kernels and not re.search(r"\b(atom|red)\.[\w.]*f(16|32|64)", ptx), module
        if module in usual and architecture == "90":
            most = 64 if "softmax" in module.source else 128
            assert all(used <= most and not spilled for used, spilled in kernels.values()), module
            assert _FLOAT64_EXP not in ptx, module
    sources = (ROOT / "app/kernels/cuda/source").glob("*.cu")
    assert {module.source for module in usual} == {path.name for path in sources}


def test_a_float64_exponential_would_be_seen():
    ((_, ptx, _),) = usage_of([modules.grouped_softmax("float64", 0)]).values()
    assert _FLOAT64_EXP in ptx


def test_cupy_is_imported_where_nothing_can_be_written(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.setenv(name, "/dev/null/home")
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    python("import app.kernels.cuda.backend")


def test_cupy_has_every_name_that_is_used():
    python(_LOOK_UP)

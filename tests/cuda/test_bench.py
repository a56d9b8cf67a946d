"""The GPU benchmark runs, and its workloads agree with PyTorch. No time is judged here."""

import json
import subprocess
import sys

import pytest
import torch

from bench.workloads import WORKLOADS
from tests.support import ROOT
from tests.support.gpu import EMULATOR

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_TINY = 0.002


@pytest.fixture
def bench(emulated):
    from bench.gpu import Bench

    return Bench(1, "cpu" if emulated else "cuda", has_jax=False, flush_bytes=64)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_at_a_tiny_scale(name, bench):
    from bench.gpu import with_gradient

    bench.checked(*with_gradient(name, "float32", _TINY), "float32")


def test_the_parts_add_to_one_results_file(bench, monkeypatch, tmp_path):
    from bench import gpu

    monkeypatch.setattr(gpu, "VARIANTS", {"float32": ("float32", _TINY / 4)})
    monkeypatch.setattr(gpu, "_WARM_UP", 1)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    for names in (["segment-sum", "gcn"], ["limits"]):
        assert gpu.run(bench, "a GPU", names, tmp_path / "results.json")
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    sides = ["ours", "ours, new index", "eager", "compiled", "CSR"]
    assert list(parts["layers, float32"]["gcn"]) == sides
    assert list(parts["limits, float32"]) == list(gpu.LIMITS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_small_step_has_pytorchs_loss(dtype, bench, thorough):
    if not thorough:
        pytest.skip("with --all-ops")
    assert list(bench.step(dtype, 0.1, steps=3)) == ["ours", "eager"]


def test_it_needs_only_the_numerical_packages(thorough):
    """A machine that is borrowed for its GPU may have none of the server's other ones."""
    absent = "fastapi pydantic starlette uvicorn httpx pyarrow orjson threadpoolctl zlib_ng"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
    script += f"sys.path[:0] = ['client', {str(EMULATOR)!r}]\n"
    script += "import app.selftest, app.kernels.cuda.backend, gradwire._tracing, tests.cases\n"
    if thorough:
        script += "import bench.gpu, pytest; sys.exit(pytest.main(['--co', '-qq', 'tests/cuda']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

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


def test_the_parts_add_to_one_results_file(bench, monkeypatch, tmp_path, thorough):
    from bench import gpu

    monkeypatch.setattr(gpu, "VARIANTS", {"float32": ("float32", _TINY / 10)})
    monkeypatch.setattr(gpu, "_WARM_UP", 1)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    for names in (["segment-sum", "gcn"], ["limits"]):
        assert gpu.run(bench, "a GPU", names, tmp_path / "results.json")
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert list(parts["layers, float32"]["gcn"]) == ["ours", "ours, new index", "eager", "compiled"]
    assert list(parts["limits, float32"]) == list(gpu.LIMITS)
    if thorough:
        monkeypatch.setattr(gpu, "_WARM_UP", 3)
        assert list(bench.step(3)) == ["ours", "eager"]


def test_it_needs_no_web_stack():
    script = "import sys\nfor name in 'fastapi pydantic starlette uvicorn httpx pyarrow'.split():\n"
    script += "    sys.modules[name] = None\n"
    script += f"sys.path += ['client']; sys.path.insert(0, {str(EMULATOR)!r})\n"
    script += "import bench.gpu, pytest; sys.exit(pytest.main(['--co', '-qq', 'tests/cuda']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""The emulated tests fail on a copy of the code that lacks a barrier, a bounds check or a wait."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

_WARPS = "test_softmax_variant and several and not log_softmax and float32"
_TRANSPOSE = "test_a_copy_of_any_permutation and float32"
SABOTAGE = {
    "barrier before reading": (
        "source/dense_softmax.cu",
        "__syncthreads();  // All shares",
        "//",
        _WARPS,
    ),
    "barrier before writing again": (
        "source/dense_softmax.cu",
        "__syncthreads();  // All have",
        "//",
        _WARPS,
    ),
    "barrier of the tile": ("source/move.cu", "__syncthreads();  // The tile is", "//", _TRANSPOSE),
    "bound of a row": ("source/dense_softmax.cu", "if (k / PACK >= packs) continue;", "", _WARPS),
    "bound of a read": (
        "source/move.cu",
        "if (top + lane < rows && left + line < columns)",
        "",
        _TRANSPOSE,
    ),
    "bound of the grid": (
        "source/common.cuh",
        "item < count;",
        "item <= count;",
        "test_gather_moves",
    ),
    "check of an index": (
        "source/common.cuh",
        "if (u64(position) < u64(size))",
        "",
        "test_known_answer and range and out",
    ),
    "alignment of 128 bits": ("softmax.py", "start % _PACK_BYTES == 0", "True", _WARPS),
    "wait for an upload": ("gpu.py", "self._stream.wait_event(sent)", "pass", _WARPS),
    "wait for a pinned buffer": (
        "transfers.py",
        "stage.crossed.synchronize()\n            stage.bytes",
        "stage.bytes",
        _WARPS,
    ),
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_the_loss_is_noticed(name, emulated, thorough, tmp_path):
    if not emulated:
        pytest.skip("a test of the emulator")
    if not thorough and name != "barrier before reading":
        pytest.skip("with --all-ops")
    file, present, instead, selection = SABOTAGE[name]
    for folder in ("app", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    target = tmp_path / "app/kernels/cuda" / file
    assert present in target.read_text()
    target.write_text(target.read_text().replace(present, instead))

    files = ["tests/cuda/test_ops.py", "tests/cuda/test_machinery.py"]
    command = [sys.executable, "-m", "pytest", "-x", "--tb=short", *files, "-k", selection]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    # A wrong answer or a crash, and not a mistake in the sabotage itself.
    assert done.returncode < 0 or "1 failed" in done.stdout, done.stdout
    assert "does not compile" not in done.stdout

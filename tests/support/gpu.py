"""The emulated GPU. It stands in for CuPy and NVRTC, so all of gradwire's own code runs on it."""

from pathlib import Path

GPU = "cuda:0"
ROOT = Path(__file__).parents[2]
EMULATOR = ROOT / "tests/cuda/emulator"

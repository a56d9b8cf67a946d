"""The emulated GPU. It stands in for CuPy and NVRTC, so all of gradwire's own code runs on it."""

from tests.support import ROOT

GPU = "cuda:0"
EMULATOR = ROOT / "tests/cuda/emulator"

"""The emulated GPU. It stands in for CuPy and NVRTC, so all of gradwire's own code runs on it."""

from unittest.mock import patch

from tests.support import ROOT

GPU = "cuda:0"
EMULATOR = ROOT / "tests/cuda/emulator"


def afresh():
    """In this context every call is worked out, and none is recorded or replayed."""
    from app.kernels.cuda.repeats import Repeats

    return patch.object(
        Repeats, "run", lambda _, gpu, call, arguments, *given: given[-1](*given[:-1])
    )

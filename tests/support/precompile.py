"""Fills the cache of CPU kernels for the dtypes that the tests use, while a core is idle anyway."""

from app.kernels import warm_up
from app.kernels.cpu.lang.kernel import _KERNELS

if __name__ == "__main__":
    warm_up("cpu")
    for dtype in ("float64", "bfloat16", "float16"):
        for kernel in _KERNELS:
            if kernel.usual_dtypes == ("float32",):
                kernel.compile(dtype)

"""What the NVIDIA driver says of this machine. It needs no CuPy, and opens no context."""

import ctypes
import importlib.util
from typing import NamedTuple

_OLDEST_DRIVER, _NEWEST_CUPY = 12, 13


class Gpus(NamedTuple):
    usable: int
    # The package's extra with the CuPy for this driver. None if there is no GPU for it.
    extra: str | None = None
    # Why none can be used.
    obstacle: str | None = None


def find_gpus() -> Gpus:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus(0, obstacle="this machine has no NVIDIA driver")
    count, version = ctypes.c_int(), ctypes.c_int()
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if status or count.value == 0:
        return Gpus(0, obstacle=f"the NVIDIA driver finds no GPU (CUDA status {status})")
    major = version.value // 1000
    if major < _OLDEST_DRIVER:
        return Gpus(0, obstacle=f"the NVIDIA driver is for CUDA {major}, but 12 or newer is needed")
    extra = f"cuda{min(major, _NEWEST_CUPY)}"
    if importlib.util.find_spec("cupy") is None:
        advice = f"run `pip install 'cupy-{extra}x[ctk]'` in the server's environment"
        return Gpus(0, extra, f"this machine has a GPU, but CuPy is missing: {advice}")
    return Gpus(count.value, extra)


if __name__ == "__main__":
    print(find_gpus().extra or "")

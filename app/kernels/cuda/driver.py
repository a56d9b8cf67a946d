"""What the NVIDIA driver says of this machine. It needs no CuPy, and opens no context."""

import ctypes
import importlib.metadata
import importlib.util
from typing import NamedTuple

_OLDEST_DRIVER, _NEWEST_CUPY = 12, 13
# A new driver still runs older cards, but CUDA 13 cannot compile for them.
_OLDEST_FOR_CUDA_13 = (7, 5)
# Of the driver's `CUdevice_attribute`.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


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
    is_old = min(_capability(driver, n) for n in range(count.value)) < _OLDEST_FOR_CUDA_13
    extra = f"cuda{_OLDEST_DRIVER if is_old else min(major, _NEWEST_CUPY)}"
    advice = f"run `pip install 'cupy-{extra}x[ctk]'` in the server's environment"
    if importlib.util.find_spec("cupy") is None:
        return Gpus(0, extra, f"this machine has a GPU, but CuPy is missing: {advice}")
    if extra == "cuda12" and any(importlib.metadata.distributions(name="cupy-cuda13x")):
        cause = "a GPU below compute capability 7.5" if is_old else "a driver for CUDA 12"
        advice = f"uninstall cupy-cuda13x, and {advice}"
        return Gpus(0, extra, f"CuPy's build for CUDA 13 cannot work with {cause}: {advice}")
    return Gpus(count.value, extra)


def _capability(driver: ctypes.CDLL, number: int) -> tuple[int, int]:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return major.value, minor.value


if __name__ == "__main__":
    print(find_gpus().extra or "")

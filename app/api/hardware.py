"""What the makers call this machine's devices."""

import ctypes
import re
from functools import cache
from pathlib import Path


@cache
def model_of(device: str) -> str | None:
    kind, _, number = device.partition(":")
    try:
        return _gpu(int(number)) if kind == "cuda" else _cpu() if device == "cpu" else None
    except (OSError, AttributeError, ValueError):
        return None


def _cpu() -> str | None:
    found = re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else None


def _gpu(number: int) -> str | None:
    """The server has initialised the driver already, and this opens no context."""
    driver = ctypes.CDLL("libcuda.so.1")
    handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = driver.cuDeviceGet(ctypes.byref(handle), number) or driver.cuDeviceGetName(
        name, len(name), handle
    )
    return None if failed else name.value.decode()

"""The few primitives that all ops are built from, once for each device.

Imports are late, so that a process loads Numba or CuPy only if it computes with it.
"""

from collections.abc import Callable
from functools import cache, partial

from app.kernels.interface import Backend, Resources

__all__ = [
    "DEVICES",
    "Backend",
    "Resources",
    "bind_thread",
    "gpu_number",
    "open_backend",
    "rest",
    "warm_up",
]

# Those that every machine has.
DEVICES = ("cpu", "numpy")


def gpu_number(device: str) -> int | None:
    kind, _, number = device.partition(":")
    return int(number) if kind == "cuda" else None


def open_backend(device: str, resources: Resources) -> Backend:
    """The back end for one call. `device` is `cpu`, `numpy` or `cuda:N`."""
    return _opener(device)(resources)


@cache
def _opener(device: str) -> Callable[[Resources], Backend]:
    if (number := gpu_number(device)) is not None:
        from app.kernels.cuda.backend import CudaBackend

        return partial(CudaBackend, number)
    if device == "cpu":
        from app.kernels.cpu import CpuBackend

        return CpuBackend
    if device == "numpy":
        from app.kernels.numpy import NumpyBackend

        return NumpyBackend
    raise ValueError(f"no back end for the device {device!r}")


def warm_up(device: str) -> None:
    """After this, the usual calls on float32 values do not wait for a compiler."""
    if (number := gpu_number(device)) is not None:
        from app.kernels.cuda import backend

        backend.warm_up(number)
    else:
        from app.kernels import cpu

        cpu.warm_up()


def bind_thread(device: str) -> None:
    """Each new thread needs this before it uses the device."""
    if (number := gpu_number(device)) is not None:
        from app.kernels.cuda.gpu import context_of

        context_of(number).device.use()


def rest(device: str) -> None:
    """Give back the device memory that was kept for the next call."""
    if gpu_number(device) is not None:
        from app.kernels.cuda import pools

        pools.release()

"""The few primitives that all ops are built from, once for each device."""

from app.kernels.interface import Backend, Resources

__all__ = ["DEVICES", "Backend", "Resources", "open_backend", "warm_up"]

DEVICES = ("cpu", "numpy")


def open_backend(device: str, resources: Resources) -> Backend:
    """The back end for one call. Imports are late, so that the front process needs no Numba."""
    if device == "cpu":
        from app.kernels.cpu import CpuBackend

        return CpuBackend(resources)
    if device == "numpy":
        from app.kernels.numpy import NumpyBackend

        return NumpyBackend(resources)
    raise ValueError(f"no back end for the device {device!r}")


def warm_up() -> None:
    """After this, no call on float32 values waits for a compiler."""
    from app.kernels import cpu

    cpu.warm_up()

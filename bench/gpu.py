"""`make bench-gpu`: the workloads beside PyTorch on one GPU, with all tensors already there."""

import argparse
import warnings
from collections.abc import Callable
from contextlib import nullcontext

import cupy
import numpy as np
import torch

from app.engine import Call, execute, plan
from app.kernels import Resources, open_backend, rest
from app.memory import Memory
from app.tensors import FLOATS, TensorSpec, dtype_named
from bench import peer
from bench.report import Table, Timing
from bench.workloads import WORKLOADS, Maker, Workload, build

# (dtype, scale)
_TABLES = (("float32", 1), ("bfloat16", 1), ("float32", 16))
# Clearing this empties L2, and lasts long enough for Python to queue the first kernels meanwhile.
_FLUSH_BYTES = 1 << 31
_COPY_BYTES = 1 << 30
_BYTE = np.dtype(np.uint8)


class Bench:
    def __init__(
        self, rounds: int, torch_device: str = "cuda", flush_bytes: int = _FLUSH_BYTES
    ) -> None:
        self._rounds = rounds
        self._torch_device = torch_device
        self._backend = open_backend("cuda:0", Resources(Memory(1 << 40)))
        # A server waits for the GPU at the end of each call, but PyTorch's side does not.
        self._backend.session = nullcontext
        self._flush = self._backend.empty((flush_bytes,), _BYTE)

    def _seconds(self, call: Callable[[], object]) -> float:
        """From a cold L2. PyTorch and gradwire both use the default stream, as these events do."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        self._backend.zero(self._flush)
        start.record()
        call()
        end.record()
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1000

    def copy_bandwidth(self, nbytes: int = _COPY_BYTES) -> float:
        source, target = (self._backend.empty((nbytes,), _BYTE) for _ in range(2))
        times = [
            self._seconds(lambda: self._backend.copy(source, target)) for _ in range(self._rounds)
        ]
        return 2 * nbytes / min(times)

    def _measure(
        self, workload: Workload, grad_out: np.ndarray | None, dtype: str
    ) -> tuple[Timing | None, tuple[int, ...]]:
        """Also gives the shape of `out`."""
        backend = self._backend
        hosted = workload.tensors | ({} if grad_out is None else {"grad_out": grad_out})
        planned = plan(
            Call(workload.op, workload.params), {n: TensorSpec.of(a) for n, a in hosted.items()}
        )
        tensors = {name: backend.upload(array) for name, array in hosted.items()}

        def ours() -> dict[str, np.ndarray]:
            return execute(
                planned, tensors, backend, lambda _, spec: backend.empty(spec.shape, spec.dtype)
            )

        results = {name: backend.fetch(array) for name, array in ours().items()}
        peer.check(workload, results, grad_out, dtype, self._torch_device)
        theirs = peer.fastest(workload, grad_out, dtype, self._seconds, self._torch_device)
        if theirs is None:
            return None, results["out"].shape
        times = [(self._seconds(ours), self._seconds(theirs)) for _ in range(self._rounds)]
        traffic = sum(array.nbytes for array in (*hosted.values(), *results.values()))
        return Timing(*map(min, zip(*times, strict=True)), traffic), results["out"].shape

    def both_ways(self, name: str, dtype: str, scale: float) -> list[Timing | None]:
        make = Maker(scale, 3, np.random.default_rng(0))
        workload = build(name, make, dtype)
        forward, shape = self._measure(workload, None, dtype)
        grad_out = make.normal(*shape).astype(dtype_named(dtype), copy=False)
        return [forward, self._measure(workload, grad_out, dtype)[0]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7, help="each side's best of these counts")
    parser.add_argument("--dtype", choices=FLOATS, help="one table, in place of the usual three")
    parser.add_argument("--scale", type=float, help="likewise; multiplies the sizes")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this needs a GPU, and a build of PyTorch that has CUDA\n")
    warnings.simplefilter("ignore", UserWarning)
    torch.set_float32_matmul_precision("highest")

    bench = Bench(arguments.rounds)
    bandwidth = bench.copy_bandwidth()
    name_of_gpu = torch.cuda.get_device_name()
    print(f"{name_of_gpu}, PyTorch {torch.__version__}; a copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    chosen = [(arguments.dtype or "float32", arguments.scale or 1)]
    for dtype, scale in chosen if arguments.dtype or arguments.scale else _TABLES:
        print(f"{dtype}, at {scale:g} times the size. Times in ms.")
        table = Table(bandwidth)
        for name in arguments.names or WORKLOADS:
            table.add(name, bench.both_ways(name, dtype, scale))
            rest("cuda:0")
            torch.cuda.empty_cache()
        table.close()


if __name__ == "__main__":
    main()

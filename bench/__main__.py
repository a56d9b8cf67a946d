"""`make bench`. docs/performance.md gives the method."""

import argparse
import os
import sys
import tempfile
import warnings

import numpy as np
import torch

from app.settings import machine_cores
from app.tensors import FLOATS, dtype_named
from bench import layer
from bench.bandwidth import copy_bandwidth
from bench.measure import measure
from bench.report import Table, Timing
from bench.workloads import WORKLOADS, Maker, build
from tests.support.server import Server

# Without a warm allocator PyTorch pays for page faults on each call, which would flatter us.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
_NAMES = (*WORKLOADS, layer.NAME)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(_NAMES))
    parser.add_argument("--threads", type=int, default=machine_cores())
    parser.add_argument("--rounds", type=int, default=7, help="each side's best of these counts")
    parser.add_argument("--dtype", choices=FLOATS, default="float32")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--skew", type=float, default=3, help="1 is uniform")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_NAMES):
        parser.error(f"no workload {', '.join(unknown)}")
    return arguments


def _both_ways(server: Server, name: str, arguments: argparse.Namespace) -> list[Timing | None]:
    make, dtype = Maker(arguments.scale, arguments.skew, np.random.default_rng(0)), arguments.dtype
    workload = build(name, make, dtype)
    plan = server.call(workload.op, workload.tensors, dry_run=True, **workload.params).json()
    shape = [size or len(workload.tensors["values"]) for size in plan["out"]["shape"]]
    grad_out = make.normal(*shape).astype(dtype_named(dtype))
    return [measure(server, workload, grad, dtype, arguments.rounds) for grad in (None, grad_out)]


def main() -> None:
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | _WARM_ALLOCATOR)
    # The server must do without: it is measured as users run it.
    for variable in _WARM_ALLOCATOR:
        os.environ.pop(variable, None)
    arguments = _arguments()
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(arguments.threads)
    bandwidth = copy_bandwidth(arguments.threads)
    print(
        f"PyTorch {torch.__version__}, {arguments.dtype}, {arguments.threads} threads; "
        f"a copy moves {bandwidth / 1e9:.1f} GB/s. Times in ms.\n"
    )
    names = arguments.names or _NAMES
    if single_ops := [name for name in names if name in WORKLOADS]:
        table = Table(bandwidth)
        flags = ("--workers", 1, "--threads", arguments.threads)
        with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server:
            for name in single_ops:
                table.add(name, _both_ways(server, name, arguments))
        table.close()
    if layer.NAME in names and arguments.dtype == "float32":
        layer.report(arguments.scale, arguments.skew, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()

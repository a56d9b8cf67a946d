"""`make bench`. docs/performance.md gives the method."""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from app import machine
from bench import chart, growth, layer, wire
from bench.bandwidth import copy_bandwidth
from bench.report import Table
from bench.suite import VARIANTS, both_ways, prepared
from bench.workloads import WORKLOADS
from tests.support import ROOT
from tests.support.server import Server

# Without a warm allocator PyTorch pays for page faults on each call, which would flatter us.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
_PARTS = (*VARIANTS, layer.NAME, "wire", "memory")
_USUAL_PARTS = [part for part in _PARTS if part != "float16"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"parts ({', '.join(_PARTS)}), and workloads for them ({', '.join(WORKLOADS)})",
    )
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--rounds", type=int, default=5, help="each side's best of these counts")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--skew", type=float, default=3, help="1 is uniform")
    parser.add_argument(
        "--chart",
        type=Path,
        default=ROOT / "docs/images/speed.svg",
        help="drawn when all standard workloads have run at their usual size and skew",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*_PARTS, *WORKLOADS}:
        parser.error(f"no part or workload {', '.join(unknown)}")
    workloads = [name for name in arguments.names if name in WORKLOADS]
    parts = [name for name in arguments.names if name in _PARTS]
    arguments.parts = parts or (["standard"] if workloads else _USUAL_PARTS)
    arguments.workloads = workloads or list(WORKLOADS)
    return arguments


def _against_pytorch(server: Server, part: str, arguments: argparse.Namespace, rate: float) -> None:
    table, variant = Table(rate), VARIANTS[part]
    for name in arguments.workloads:
        workload, grad_out = prepared(server, name, variant, arguments.scale, arguments.skew)
        table.add(name, both_ways(server, workload, grad_out, variant.dtype, arguments.rounds))
    table.close()
    usual = (part, arguments.scale, arguments.skew) == ("standard", 1, 3)
    if usual and len(table.rows) == len(WORKLOADS):
        chart.draw(table.rows, arguments.threads, arguments.chart)


def main() -> None:
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | _WARM_ALLOCATOR)
    # The server must do without: it is measured as users run it.
    for variable in _WARM_ALLOCATOR:
        os.environ.pop(variable, None)
    arguments = _arguments()
    threads, scale, rounds = arguments.threads, arguments.scale, arguments.rounds
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(threads)
    bandwidth = copy_bandwidth(threads)
    print(
        f"PyTorch {torch.__version__}, {threads} threads; "
        f"a copy moves {bandwidth / 1e9:.1f} GB/s. Times in ms.\n"
    )
    flags = ("--workers", 1, "--threads", threads)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server:
        for part in arguments.parts:
            print(f"== {part}", flush=True)
            if part in VARIANTS:
                _against_pytorch(server, part, arguments, bandwidth)
            elif part == layer.NAME:
                layer.report(scale, arguments.skew, threads, rounds)
            elif part == "wire":
                print(*wire.lines(threads, rounds), "", sep="\n")
            else:
                print(*growth.lines(server, arguments.workloads, scale, threads), "", sep="\n")


if __name__ == "__main__":
    main()

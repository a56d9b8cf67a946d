"""`make bench`. docs/performance.md gives the method."""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from app import machine
from app.kernels.cache import KernelCache
from bench import (
    growth,
    layers,
    measure,
    models,
    results,
    segment_workloads,
    small_step,
    sparse_product,
    wire,
)
from bench.suite import VARIANTS, prepared
from bench.workloads import WORKLOADS
from tests.support.server import Server
from tools.figures import Row

# Without a warm allocator PyTorch pays for page faults on each call, which would flatter us.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}

Rows = Iterator[tuple[str, Row]]


def _chosen(names: dict[str, object], arguments: argparse.Namespace) -> list[str]:
    return [name for name in names if name in arguments.workloads] or list(names)


def _ops(workloads: dict, variant: str, server: Server, arguments: argparse.Namespace) -> Rows:
    for name in _chosen(workloads, arguments):
        made = prepared(server, workloads[name], VARIANTS[variant], arguments.scale, arguments.skew)
        yield name, measure.of_an_op(server, *made, VARIANTS[variant].dtype, arguments.rounds)


def _layers(server: Server, arguments: argparse.Namespace) -> Rows:
    for name in _chosen(layers.LAYERS, arguments):
        made = layers.build(name, arguments.scale, arguments.skew)
        yield name, measure.of_a_layer(server, *made, arguments.rounds)


_USUAL: dict[str, Callable[[Server, argparse.Namespace], Rows]] = {
    "layers": _layers,
    "ops": partial(_ops, WORKLOADS, "standard"),
    "segment-ops": partial(_ops, segment_workloads.WORKLOADS, "standard"),
    "sparse-product": lambda server, a: sparse_product.rows(server, a.scale, a.skew, a.rounds),
    "small-step": lambda server, a: iter([("GIN", small_step.times(server, a.rounds))]),
    "models": lambda server, a: models.rows(
        a.scale, a.threads, a.rounds, a.skew, _chosen(models.CONVOLUTIONS, a)
    ),
    "wire": lambda server, a: wire.rows(a.threads, a.rounds),
    "growth": lambda server, a: growth.rows(server, a.scale, a.threads),
}
_PARTS = _USUAL | {name: partial(_ops, WORKLOADS, name) for name in VARIANTS if name != "standard"}
_WORKLOADS = (*layers.LAYERS, *WORKLOADS, *segment_workloads.WORKLOADS)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"parts ({', '.join(_PARTS)}), and workloads for them ({', '.join(_WORKLOADS)})",
    )
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--rounds", type=int, default=5, help="each side's best of these counts")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--skew", type=float, default=3, help="1 is uniform")
    parser.add_argument(
        "--record", action="store_true", help=f"put the figures in {results.PATH.name} and the docs"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*_PARTS, *_WORKLOADS}:
        parser.error(f"no part or workload {', '.join(unknown)}")
    arguments.workloads = [name for name in arguments.names if name in _WORKLOADS]
    arguments.parts = [name for name in arguments.names if name in _PARTS]
    if arguments.workloads and not arguments.parts:
        parser.error("name the part that those workloads belong to, such as layers or ops")
    if arguments.record and (arguments.workloads or (arguments.scale, arguments.skew) != (1, 3)):
        parser.error("only whole parts at the usual size and skew are recorded")
    return arguments


def main() -> None:
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | _WARM_ALLOCATOR)
    # The server must do without: it is measured as users run it.
    for variable in _WARM_ALLOCATOR:
        os.environ.pop(variable, None)
    arguments = _arguments()
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(arguments.threads)
    setting = results.setting(arguments.threads)
    print(f"{setting}\n")
    flags = ("--workers", 1, "--threads", arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        # No generated kernel is cached, so a first call pays for compiling its own.
        (built_in := KernelCache("numba").folder).mkdir(parents=True, exist_ok=True)
        Path(folder, built_in.name).symlink_to(built_in)
        with Server(folder, *flags, env={"NUMBA_CACHE_DIR": folder}) as server:
            for part in arguments.parts or _USUAL:
                print(f"== {part}", flush=True)
                rows = {}
                for name, row in _PARTS[part](server, arguments):
                    rows[name] = row
                    print(results.line(name, row), flush=True)
                print(results.summary(rows), end="\n\n")
                if arguments.record:
                    results.record(setting, part, rows)


if __name__ == "__main__":
    main()

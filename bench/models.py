"""Unchanged PyG models: a step of `train_step` and of `remote`, against eager and compiled PyG.

Each way runs in a fresh process, with a fresh server, so that its peak memory is its own.

    python -m bench.models [--scale 1] [--threads 2] [--rounds 5] [gcn sage gatv2 transformer]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gradwire
from bench.layers import DEPTH, EDGES, HEADS, NODES
from bench.measure import SETTLE_SECONDS, memory_of, seconds_of
from tests.support import ROOT
from tests.support.server import Server

WIDTH, BLOCKS, CLASSES = HEADS * DEPTH, 3, 10
CONVOLUTIONS: dict[str, Callable[[], nn.Module]] = {
    "gcn": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "sage": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "gatv2": lambda: pyg.GATv2Conv(WIDTH, DEPTH, HEADS),
    "transformer": lambda: pyg.TransformerConv(WIDTH, DEPTH, HEADS),
}
PEERS, OURS = ("eager", "compiled"), ("train_step", "remote")
_WARM_UP_STEPS = 2
# glibc then keeps freed blocks, which spares PyTorch the page faults of each new tensor.
_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Net(nn.Module):
    def __init__(self, convolution: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(BLOCKS))
        self.convolutions = nn.ModuleList(convolution() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            x = x + F.gelu(convolution(norm(x), edge_index))
        return self.head(x)


def _loss(model: Any, x: Tensor, edge_index: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x, edge_index), y)


def _batch(scale: float, skew: float) -> tuple[Tensor, Tensor, Tensor]:
    nodes, edges = (max(round(count * scale), 2) for count in (NODES, EDGES))
    targets = (nodes * torch.rand(edges, dtype=torch.float64) ** skew).long().sort().values
    edge_index = torch.stack([torch.randint(nodes, (edges,)), targets])
    return torch.randn(nodes, WIDTH), edge_index, torch.randint(CLASSES, (nodes,))


def _step(way: str, model: Any, client: Any) -> Callable[..., Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    if way == "train_step":
        return gradwire.torch.train_step(client, model, _loss, optimizer)
    if way != "eager":
        model = gradwire.torch.remote(client, model) if way == "remote" else torch.compile(model)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        (loss := _loss(model, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def _in_this_process(
    name: str, way: str, scale: float, skew: float, threads: int, rounds: int
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    with ExitStack() as stack:
        pids, client = [os.getpid()], None
        if way in OURS:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(Server(folder, "--workers", 1, "--threads", threads))
            client = stack.enter_context(gradwire.Client(server.url, key=""))
            pids += [server.process.pid, *(worker.pid for worker in server.workers)]
        idle = sum(memory_of(pid, "VmRSS") for pid in pids)
        step, batch = _step(way, Net(CONVOLUTIONS[name]), client), _batch(scale, skew)
        losses: list[float] = []
        times = []
        for _ in range(_WARM_UP_STEPS + rounds):
            time.sleep(SETTLE_SECONDS)
            times.append(seconds_of(lambda: losses.append(step(*batch).item())))
        peak = sum(memory_of(pid, "VmHWM") for pid in pids)
    return {
        "seconds": min(times[_WARM_UP_STEPS:] or times),
        "first_seconds": times[0],
        "peak_bytes": peak,
        "peak_bytes_over_idle": peak - idle,
        "losses": losses,
    }


def _in_a_fresh_process(*arguments: Any, **variables: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.models", "--one", json.dumps(arguments)]
    path = os.pathsep.join([str(ROOT), str(ROOT / "client")])
    environment = os.environ | variables | {"PYTHONPATH": path}
    return dict(json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]))


def measure(
    name: str, scale: float = 1, skew: float = 3, threads: int = 2, rounds: int = 5,
    ways: Iterable[str] = (*PEERS, *OURS),
) -> dict[str, dict[str, Any]]:  # fmt: skip
    """For each way: its best step, its first step, and the peak memory of all its processes.

    Our first step holds the export, the upload and the server's compiling. A peer's time is the
    better of two allocators, and its memory is with the default one, which holds on to less.
    """
    found: dict[str, dict[str, Any]] = {}
    for way in ways:
        arguments = (name, way, scale, skew, threads, rounds)
        found[way] = _in_a_fresh_process(*arguments)
        if way in PEERS:
            warm = _in_a_fresh_process(*arguments, **_WARM_ALLOCATOR)
            found[way]["seconds"] = min(found[way]["seconds"], warm["seconds"])
    first, *others = found.values()
    for other in others:
        np.testing.assert_allclose(other["losses"], first["losses"], rtol=1e-3, err_msg=name)
    return found


def report(name: str, found: dict[str, dict[str, Any]]) -> None:
    print(
        f"{name:14}{'step, ms':>10}{'speed':>8}{'first, s':>10}{'peak, MiB':>11}{'over idle':>11}"
    )
    best = min((found[way]["seconds"] for way in PEERS if way in found), default=np.nan)
    for way, each in found.items():
        print(
            f"  {way:12}{1000 * each['seconds']:10.0f}{best / each['seconds']:7.2f}x"
            f"{each['first_seconds']:10.1f}{each['peak_bytes'] / 2**20:11.0f}"
            f"{each['peak_bytes_over_idle'] / 2**20:11.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CONVOLUTIONS))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--skew", type=float, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ways", default=",".join((*PEERS, *OURS)))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(_in_this_process(*json.loads(options.one))))
        return
    for name in options.names:
        sizes = (options.scale, options.skew, options.threads, options.rounds)
        report(name, measure(name, *sizes, ways=options.ways.split(",")))


if __name__ == "__main__":
    main()

"""Unchanged PyG models: a step of `train_step` and of `remote`, against eager and compiled PyG.

Each way runs in a fresh process, with a fresh server, so that its peak memory is its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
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
from tools.figures import Row

WIDTH, BLOCKS, CLASSES = HEADS * DEPTH, 3, 10
CONVOLUTIONS: dict[str, Callable[[], nn.Module]] = {
    "gcn": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "sage": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "gatv2": lambda: pyg.GATv2Conv(WIDTH, DEPTH, HEADS),
    "transformer": lambda: pyg.TransformerConv(WIDTH, DEPTH, HEADS),
}
_OURS = ("ours", "remote")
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
    if way == "ours":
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
    name: str, scale: float, skew: float, threads: int, rounds: int, way: str
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    with ExitStack() as stack:
        pids, client = [os.getpid()], None
        if way in _OURS:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(Server(folder, "--workers", 1, "--threads", threads))
            client = stack.enter_context(gradwire.Client(server.url, key=""))
            pids += [server.process.pid, *(worker.pid for worker in server.workers)]
        idle = sum(memory_of(pid, "VmRSS") for pid in pids)
        step, batch = _step(way, Net(CONVOLUTIONS[name]), client), _batch(scale, skew)
        export = 0.0
        if isinstance(step, gradwire.torch.TrainStep):
            export = seconds_of(partial(step._variants.bind, batch, {}))
        losses: list[float] = []
        times = []
        for _ in range(_WARM_UP_STEPS + rounds):
            time.sleep(SETTLE_SECONDS)
            times.append(seconds_of(lambda: losses.append(step(*batch).item())))
        peak = sum(memory_of(pid, "VmHWM") for pid in pids)
    return {
        "seconds": min(times[_WARM_UP_STEPS:]),
        "export": export,
        "peak": peak,
        "added": peak - idle,
        "losses": losses,
    }


def _in_a_fresh_process(*arguments: Any, **variables: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.models", json.dumps(arguments)]
    path = os.pathsep.join([str(ROOT), str(ROOT / "client")])
    environment = os.environ | variables | {"PYTHONPATH": path}
    return dict(json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]))


def rows(
    scale: float, threads: int, rounds: int, skew: float = 3, names: Iterable[str] = CONVOLUTIONS
) -> Iterator[tuple[str, Row]]:
    """Ours is `train_step`. Memory is the sum of the peaks of client, server and worker.

    PyTorch is timed with a warm allocator. Its memory is with the default one, which holds less.
    """
    for name in names:
        run = partial(_in_a_fresh_process, name, scale, skew, threads, rounds)
        cold = run("eager")
        found = {way: run(way, **_WARM_ALLOCATOR) for way in ("eager", "compiled")}
        found |= {way: run(way) for way in _OURS}
        for way, each in found.items():
            np.testing.assert_allclose(each["losses"], cold["losses"], rtol=1e-3, err_msg=way)
        row = {way: each["seconds"] for way, each in found.items()}
        row["eager"], row["export"] = min(row["eager"], cold["seconds"]), found["ours"]["export"]
        for kind in ("peak", "added"):
            row |= {f"eager {kind} MiB": cold[kind], f"ours {kind} MiB": found["ours"][kind]}
        yield name, row


if __name__ == "__main__":
    print(json.dumps(_in_this_process(*json.loads(sys.argv[1]))))

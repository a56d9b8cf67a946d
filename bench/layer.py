"""The graph attention layer with gradients: our whole HTTP call, and PyTorch Geometric in process.

Run as a module, it is the fresh process in which the peer's memory is measured.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from torch_geometric.utils import scatter, softmax

from bench.measure import SETTLE_SECONDS, memory_of, seconds_of
from bench.workloads import Maker
from tests.support.layer import LAYER
from tests.support.server import Server

NAME = "attention-layer"
_RESULTS = ("out", "grad_scores", "grad_h")
_HEADS, _DEPTH = 4, 16


def _inputs(make: Maker) -> dict[str, np.ndarray]:
    nodes, edges = make.n(100_000), make.n(2_000_000)
    return {
        "scores": make.normal(edges, _HEADS, 1),
        "h": make.normal(nodes, _HEADS, _DEPTH),
        "source": make.rng.integers(0, nodes, edges),
        "target": np.sort(make.skewed(edges, nodes)),
        "grad_out": make.normal(nodes, _HEADS, _DEPTH),
    }


def _peer(inputs: dict[str, np.ndarray]) -> Callable[[], list[torch.Tensor]]:
    scores, h, source, target, grad_out = map(torch.from_numpy, inputs.values())
    leaves = [scores.requires_grad_(), h.requires_grad_()]

    def layer() -> list[torch.Tensor]:
        weight = softmax(scores, target, num_nodes=len(h))
        out = scatter(weight * h.index_select(0, source), target, dim_size=len(h))
        return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]

    return layer


def _peers_memory(scale: float, skew: float, threads: int) -> tuple[int, int]:
    """Idle, and at its peak. With the default allocator, which gives memory back at once."""
    command = [sys.executable, "-m", __name__, str(scale), str(skew), str(threads)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def report(scale: float, skew: float, threads: int, rounds: int) -> None:
    inputs = _inputs(Maker(scale, skew, np.random.default_rng(0)))
    theirs = _peer(inputs)
    query = {"use": tuple(inputs), "keep": _RESULTS, "nodes": len(inputs["h"]), "device": "cpu"}
    flags = ("--workers", 1, "--threads", threads)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server:
        pids = [server.process.pid, *(worker.pid for worker in server.workers)]
        idle = sum(memory_of(pid, "VmRSS") for pid in pids)
        server.client.put("/v1/programs/layer", json=LAYER).raise_for_status()
        for name, array in inputs.items():
            server.put(name, array).raise_for_status()

        def ours() -> None:
            server.run("layer", b"", **query).raise_for_status()

        first, times = seconds_of(ours), []
        for _ in range(rounds):
            peers_time = seconds_of(theirs)
            time.sleep(SETTLE_SECONDS)
            times.append((peers_time, seconds_of(ours)))
        peak = sum(memory_of(pid, "VmHWM") for pid in pids)
        for name, expected in zip(_RESULTS, theirs(), strict=True):
            allowed = 1e-4 * float(expected.abs().max())
            np.testing.assert_allclose(server.fetch(name), expected, 0, allowed, err_msg=name)

    peers_best, best = map(min, zip(*times, strict=True))
    peers_idle, peers_peak = _peers_memory(scale, skew, threads)
    print(f"{NAME:34}       PyG      ours     ratio")
    for label, peers, own, unit in (
        ("  time, ms", peers_best, best, 1e-3),
        ("  our first call, which sorts, ms", peers_best, first, 1e-3),
        ("  peak memory over idle, MiB", peers_peak - peers_idle, peak - idle, 2**20),
        ("  peak memory in all, MiB", peers_peak, peak, 2**20),
    ):
        print(f"{label:34}{peers / unit:10.0f}{own / unit:10.0f}{peers / own:9.2f}x")
    print()


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    at_rest = memory_of("self", "VmRSS")
    _peer(_inputs(Maker(*map(float, sys.argv[1:3]), np.random.default_rng(0))))()
    print([at_rest, memory_of("self", "VmHWM")])

"""The server's peak memory in a call, and how that and the time grow with the size."""

import tempfile
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

import torch

from bench.measure import compute_seconds, memory_of, seconds_of
from bench.report import Line
from bench.suite import Variant, prepared
from bench.wire import Poster
from tests.support.server import Server, as_query, npz

# One of each kind of kernel. At ten times the size they take a while to make.
GROWN = ("softmax-rows", "sparse-columns", "gather-elements", "scatter-max-rows", "segment-softmax")
# The first pays for page faults.
_ROUNDS = 6


def _measured(name: str, scale: float, threads: int, planner: Server) -> tuple[float, int, int]:
    """On a fresh server: the time, the peak over idle, and the bytes of request and reply."""
    workload, grad_out = prepared(planner, name, Variant(), scale, skew=3)
    body = npz(**workload.tensors, grad_out=grad_out)
    flags = ("--workers", 1, "--threads", threads)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server:
        front, worker = server.process.pid, server.workers[0].pid
        idle = memory_of(front, "VmRSS") + memory_of(worker, "VmRSS")
        # httpx takes so long over a gigabyte that the server would free its buffers meanwhile.
        poster, times = Poster(server.port), []
        query = urlencode(as_query({**workload.params, "device": "cpu"}))
        for _ in range(_ROUNDS):
            reply = poster.post(f"/v1/ops/{workload.op}?{query}", body)
            times.append(compute_seconds(poster.timing))
        # Both map the buffers, which count once.
        shared = min(memory_of(pid, "RssShmem") for pid in (front, worker))
        peak = memory_of(front, "VmHWM") + memory_of(worker, "VmHWM") - shared - idle
    return min(times), peak, len(body) + len(reply)


def _shuffle_seconds(rows: int, width: int) -> float:
    """PyTorch copies each row once, in random order."""
    x, out, order = torch.ones(rows, width), torch.ones(rows, width), torch.randperm(rows)
    return min(seconds_of(lambda: torch.index_select(x, 0, order, out=out)) for _ in range(5))


def lines(planner: Server, names: Sequence[str], scale: float, threads: int) -> Iterator[Line]:
    for name in names:
        seconds, peak, moved = _measured(name, scale, threads, planner)
        yield Line(f"{name}: peak memory / request and reply", peak, moved, "MiB")
        if name in GROWN:
            later, higher, _ = _measured(name, 10 * scale, threads, planner)
            yield Line(f"{name}: time at 10 times the size / at 1", later, seconds)
            yield Line(f"{name}: memory at 10 times the size / at 1", higher, peak, "MiB")
    # What the machine itself does to random accesses as the data outgrows its caches.
    for what, rows, width in (("elements", 2_000_000, 1), ("rows", 500_000, 32)):
        times = (_shuffle_seconds(round(rows * scale * n), width) for n in (10, 1))
        yield Line(f"a plain shuffle of {what}: time at 10 times / at 1", *times)

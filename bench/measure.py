"""Times one workload on a server and in PyTorch."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench import peer
from bench.report import Timing
from bench.workloads import Workload
from tests.support.server import Server, npz, tensors_of

# PyTorch's threads spin for a while after a call, and would take a core from ours.
SETTLE_SECONDS = 0.05


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def compute_seconds(timing: str) -> float:
    return float(re.findall(r"compute;dur=([\d.]+)", timing)[0]) / 1000


def memory_of(pid: int | str, field: str) -> int:
    """In bytes, from the process's status on Linux."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure(
    server: Server, workload: Workload, grad_out: np.ndarray | None, dtype: str, rounds: int
) -> Timing | None:
    """None if PyTorch cannot run this workload in this dtype."""
    tensors = workload.tensors | ({} if grad_out is None else {"grad_out": grad_out})
    body = npz(**tensors)
    results = tensors_of(server.call(workload.op, body, device="cpu", **workload.params))
    peer.check(workload, results, grad_out, dtype)
    fastest = peer.fastest(workload, grad_out, dtype, seconds_of)
    if fastest is None:
        return None

    ours, theirs = [], []
    for _ in range(rounds):
        theirs.append(seconds_of(fastest))
        time.sleep(SETTLE_SECONDS)
        response = server.call(workload.op, body, device="cpu", **workload.params)
        ours.append(compute_seconds(response.headers["server-timing"]))
        del response  # Else two replies are held at once.
    traffic = sum(array.nbytes for array in (*tensors.values(), *results.values()))
    return Timing(min(ours), min(theirs), traffic)

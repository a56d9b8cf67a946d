"""Times one workload on a server and in PyTorch."""

import re
import time
from collections.abc import Callable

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
        header = server.call(workload.op, body, device="cpu", **workload.params).headers[
            "server-timing"
        ]
        ours.append(float(re.findall(r"compute;dur=([\d.]+)", header)[0]) / 1000)
    traffic = sum(array.nbytes for array in (*tensors.values(), *results.values()))
    return Timing(min(ours), min(theirs), traffic)

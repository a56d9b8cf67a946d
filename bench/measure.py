"""Times one workload on both sides."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bench import peer
from bench.workloads import Workload
from tests.support.server import Server, npz, tensors_of

# Of the largest value. It allows for PyTorch's own rounding, which is the larger.
_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-11}
# PyTorch's threads spin for a while after a call, and would take a core from ours.
_SETTLE_SECONDS = 0.05
_TRIALS = 2


class Timing(NamedTuple):
    ours: float
    theirs: float
    # The bytes of all inputs and results.
    traffic: int

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _check(ours: dict[str, np.ndarray], theirs: peer.Results, dtype: str) -> None:
    for name, tensor in theirs.items():
        expected = peer.as_array(tensor)
        allowed = _TOLERANCE[dtype] * np.abs(expected).max()
        found = ours[name].astype(np.float64)
        np.testing.assert_allclose(found, expected, rtol=0, atol=allowed, err_msg=name)


def measure(
    server: Server, workload: Workload, grad_out: np.ndarray | None, dtype: str, rounds: int
) -> Timing | None:
    """None if PyTorch cannot run this workload in this dtype."""
    tensors = workload.tensors | ({} if grad_out is None else {"grad_out": grad_out})
    body = npz(**tensors)
    results = tensors_of(server.call(workload.op, body, **workload.params))
    # In half types PyTorch's long sums are too far off to check against.
    exact = dtype if dtype == "float64" else "float32"
    _check(results, peer.prepare(workload, workload.peers[0], grad_out, exact)(), dtype)

    calls = [peer.prepare(workload, form, grad_out, dtype) for form in workload.peers]
    try:
        fastest = min(calls, key=lambda call: min(_seconds(call) for _ in range(_TRIALS)))
    except NotImplementedError:
        return None

    ours, theirs = [], []
    for _ in range(rounds):
        theirs.append(_seconds(fastest))
        time.sleep(_SETTLE_SECONDS)
        header = server.call(workload.op, body, **workload.params).headers["server-timing"]
        ours.append(float(re.findall(r"compute;dur=([\d.]+)", header)[0]) / 1000)
    traffic = sum(array.nbytes for array in (*tensors.values(), *results.values()))
    return Timing(min(ours), min(theirs), traffic)

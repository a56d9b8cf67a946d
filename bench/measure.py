"""Times one workload on a server and in each peer."""

import math
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import peer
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


def race(
    ours: Callable[[], float], peers: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, float]:
    """Each one's best time, in seconds. They take turns, and ours times itself."""
    best = dict.fromkeys([*peers, "ours"], math.inf)
    for _ in range(rounds):
        for name in best:
            time.sleep(SETTLE_SECONDS)
            best[name] = min(best[name], ours() if name == "ours" else seconds_of(peers[name]))
    return best


def of_an_op(
    server: Server, workload: Workload, grad_out: np.ndarray | None, dtype: str, rounds: int
) -> dict[str, float]:
    body = npz(**workload.tensors, **({} if grad_out is None else {"grad_out": grad_out}))
    call = partial(server.call, workload.op, body, device="cpu", **workload.params)
    peer.check(workload, tensors_of(call()), grad_out, dtype)
    peers = peer.contenders(workload, grad_out, dtype, seconds_of)
    return race(lambda: compute_seconds(call().headers["server-timing"]), peers, rounds)


def resident_call(server: Server, program: Any, tensors: Mapping[str, Any], **query: Any) -> Any:
    """Stores the program and its inputs, and gives the call, whose results stay on the server."""
    server.clear()
    server.client.put("/v1/programs/timed", content=program.text).raise_for_status()
    for name, array in tensors.items():
        server.put(name, array).raise_for_status()
    floats = [name for name in program.inputs if tensors[name].dtype.kind not in "iu"]
    kept = ["out", *(f"grad_{name}" for name in floats if "grad_out" in tensors)]
    query |= {"use": tuple(tensors), "keep": tuple(kept), "device": "cpu"}
    return lambda: server.run("timed", b"", **query).raise_for_status()


def of_a_layer(
    server: Server, workload: Workload, grad_out: np.ndarray, rounds: int
) -> dict[str, float]:
    tensors = workload.tensors | {"grad_out": grad_out}
    call = resident_call(server, workload.op, tensors, **workload.params)
    first = seconds_of(call)
    names = ["out", *(f"grad_{n}" for n, a in workload.tensors.items() if a.dtype.kind == "f")]
    peer.check(workload, {name: server.fetch(name) for name in names}, grad_out, "float32")
    peers = peer.contenders(workload, grad_out, "float32", seconds_of)
    return race(lambda: seconds_of(call), peers, rounds) | {"first call": first}

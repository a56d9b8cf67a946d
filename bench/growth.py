"""The server's peak memory in a call, and how that and the time grow with the size."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from urllib.parse import urlencode

from bench import layers
from bench.measure import compute_seconds, memory_of, resident_call, seconds_of
from bench.suite import Variant, prepared
from bench.wire import Poster
from bench.workloads import WORKLOADS
from tests.support import layers as programs
from tests.support.server import Server, as_query, npz
from tools.figures import Row

# One of each kind of kernel. At ten times the size they take a while to make.
_OPS = ("softmax-rows", "sparse-columns", "gather-elements", "scatter-max-rows", "segment-softmax")
_LAYERS = ("gcn", "sage-max", "transformer", "edgeconv")
# The first pays for page faults.
_ROUNDS = 4

# From a fresh server: the call, which times itself.
_Prepare = Callable[[Server], Callable[[], float]]


def _measured(prepare: _Prepare, threads: int) -> tuple[float, int]:
    """The time, and the peak over the idle processes."""
    flags = ("--workers", 1, "--threads", threads)
    with tempfile.TemporaryDirectory() as folder, Server(folder, *flags) as server:
        pids = server.process.pid, server.workers[0].pid
        idle = sum(memory_of(pid, "VmRSS") for pid in pids)
        call = prepare(server)
        seconds = min(call() for _ in range(_ROUNDS))
        # Both map the buffers, which count once.
        shared = min(memory_of(pid, "RssShmem") for pid in pids)
        return seconds, sum(memory_of(pid, "VmHWM") for pid in pids) - shared - idle


def _op(name: str, planner: Server, scale: float, server: Server) -> Callable[[], float]:
    workload, grad_out = prepared(planner, WORKLOADS[name], Variant(), scale, skew=3)
    body = npz(**workload.tensors, grad_out=grad_out)
    # httpx takes so long over a gigabyte that the server would free its buffers meanwhile.
    poster, query = Poster(server.port), urlencode(as_query({**workload.params, "device": "cpu"}))

    def call() -> float:
        poster.post(f"/v1/ops/{workload.op}?{query}", body)
        return compute_seconds(poster.timing)

    return call


def _layer(name: str, scale: float, server: Server) -> Callable[[], float]:
    """Only the edges grow."""
    program, shapes = programs.layers(layers.HEADS, layers.DEPTH)[name]
    tensors = programs.layer_inputs(shapes, layers.NODES, round(layers.EDGES * scale))
    return partial(seconds_of, resident_call(server, program, tensors, nodes=layers.NODES))


def rows(planner: Server, scale: float, threads: int) -> Iterator[tuple[str, Row]]:
    cases = {name: partial(_layer, name) for name in _LAYERS}
    for name, case in (cases | {name: partial(_op, name, planner) for name in _OPS}).items():
        (seconds, peak), (later, higher) = (
            _measured(partial(case, scale * factor), threads) for factor in (1, 10)
        )
        grown = {"time, times": later / seconds, "memory, times": higher / peak}
        yield name, {"ms": seconds, "peak MiB": peak, **grown}

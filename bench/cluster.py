"""Times calls on a local pool and on a two-node Ray cluster, and loads the front process."""

import http.client
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import psutil

from tests.cluster.nodes import Cluster, serving
from tests.support.server import Server, npz

MIB = 1 << 20
_SOFTMAX = "/v1/ops/softmax"
_LOAD_SECONDS = 4
_CLIENTS = 4


def _rows(nbytes: int) -> np.ndarray:
    return np.ones((nbytes // 1024, 256), np.float32)


def _caller(server: Server, path: str, body: bytes) -> Callable[[], None]:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    sink = bytearray(MIB)

    def call() -> None:
        connection.request("POST", path, body)
        with closing(connection.getresponse()) as response:
            assert response.status in (200, 204), response.read()
            while response.readinto(sink):
                pass

    return call


def _latencies(servers: list[Server], path: str, body: bytes, rounds: int) -> list[float]:
    """Medians. The servers take turns, so that other load on the machine hits both."""
    calls = [_caller(server, path, body) for server in servers]
    times: list[list[float]] = [[] for _ in servers]
    for _ in range(3 + rounds):
        for call, taken in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[3:]) for taken in times]


def _repeat(call: Callable[[], None], end: float) -> int:
    count = 0
    while time.monotonic() < end:
        call()
        count += 1
    return count


def _cpu_seconds_a_call(
    server: Server, processes: list[psutil.Process], body: bytes
) -> list[float]:
    """Under load. Other users of the machine change this far less than they change a rate."""
    before = [sum(process.cpu_times()[:2]) for process in processes]
    callers = [_caller(server, _SOFTMAX, body) for _ in range(_CLIENTS)]
    with ThreadPoolExecutor(_CLIENTS) as clients:
        calls = sum(clients.map(partial(_repeat, end=time.monotonic() + _LOAD_SECONDS), callers))
    after = [sum(process.cpu_times()[:2]) for process in processes]
    return [(late - early) / calls for early, late in zip(before, after, strict=True)]


def _compare(local: Server, ray: Server) -> None:
    for server in (local, ray):
        server.call("softmax", {"x": _rows(32 * MIB)}, keep="out:w").raise_for_status()
    batch = npz(**{f"{item}/x": _rows(1024) for item in range(256)})
    print("| call | local, ms | Ray, ms | ratio |\n| --- | --- | --- | --- |")
    for name, path, body, rounds in (
        ("1 KiB each way", _SOFTMAX, npz(x=_rows(1024)), 200),
        ("1 MiB each way", _SOFTMAX, npz(x=_rows(MIB)), 50),
        ("32 MiB each way", _SOFTMAX, npz(x=_rows(32 * MIB)), 10),
        ("32 MiB resident, result kept", f"{_SOFTMAX}?use=x:w&keep=out:w", b"", 20),
        ("batch of 256 items of 1 KiB", _SOFTMAX, batch, 20),
    ):
        here, there = _latencies([local, ray], path, body, rounds)
        print(f"| {name} | {1e3 * here:.1f} | {1e3 * there:.1f} | {there / here:.1f} |")


def _find_limits(local: Server, ray: Server) -> None:
    front = psutil.Process(ray.process.pid)
    print("\n| process | calls a CPU second | GB in and out a CPU second |\n| --- | --- | --- |")
    for server, processes in (
        (local, {"front, local pool": psutil.Process(local.process.pid)}),
        (ray, {"front, Ray": front, "relay": front.children()[0]}),
    ):
        small, large = (
            _cpu_seconds_a_call(server, list(processes.values()), npz(x=_rows(size)))
            for size in (1024, 32 * MIB)
        )
        for name, a_small, a_large in zip(processes, small, large, strict=True):
            print(f"| {name} | {1 / a_small:.0f} | {64 * MIB / a_large / 1e9:.1f} |")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as here,
        tempfile.TemporaryDirectory() as there,
        Server(here, "--workers", 2, "--threads", 1) as local,
        Cluster() as cluster,
        serving(cluster, there) as ray,
    ):
        _compare(local, ray)
        _find_limits(local, ray)


if __name__ == "__main__":
    main()

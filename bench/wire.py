"""Whole round trips over loopback, against a raw socket and an empty FastAPI route."""

import http.client
import io
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa

from bench.measure import seconds_of
from tests.support.server import Server, npy, npz
from tools.figures import Row

_SOFTMAX = "/v1/ops/softmax?device=cpu"
_ITEMS = 1000


class Poster:
    """The standard library's client, on one connection, reading into a reused buffer."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self._buffer = memoryview(bytearray())
        # The last reply's Server-Timing.
        self.timing = ""

    def post(self, path: str, body: bytes) -> memoryview:
        self._connection.request("POST", path, body)
        response = self._connection.getresponse()
        size, self.timing = response.length or 0, response.getheader("server-timing", "")
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        response.readinto(self._buffer[:size])
        response.read()
        assert response.status == 200, bytes(self._buffer[:size])
        return self._buffer[:size]


@contextmanager
def _peer(kind: str) -> Iterator[int]:
    command = [sys.executable, "-m", "bench.wire_peers", kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def _best(rounds: int, *sides: Callable[[], float]) -> list[float]:
    """They alternate, after one round of warming up."""
    times = [[side() for side in sides] for _ in range(rounds + 1)][1:]
    return [min(column) for column in zip(*times, strict=True)]


def _row(label: str, this: float, that: float) -> tuple[str, Row]:
    return label, {"first": this, "second": that, "times": this / that}


def _arrow(x: np.ndarray) -> bytes:
    table, sink = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _large(ours: Poster, rounds: int) -> Iterator[tuple[str, Row]]:
    x = np.random.default_rng(0).standard_normal((16384, 1024), np.float32)
    with _peer("echo") as port, socket.create_connection(("127.0.0.1", port)) as connection:
        data, back = x.tobytes(), bytearray(x.nbytes)

        def echo() -> None:
            connection.sendall(len(data).to_bytes(8))
            connection.sendall(data)
            connection.recv_into(back, len(back), socket.MSG_WAITALL)

        for name, body in (("npy", npy(x)), ("npz", npz(x=x)), ("arrow", _arrow(x))):
            call = partial(ours.post, f"{_SOFTMAX}&format={name}", body)
            times = _best(rounds, partial(seconds_of, call), partial(seconds_of, echo))
            yield _row(f"64 MiB softmax as {name} / raw echo", *times)
        out = np.load(io.BytesIO(ours.post(f"{_SOFTMAX}&format=npy", npy(x))))
        np.testing.assert_allclose(out.sum(axis=1), 1, rtol=1e-5)


def _small(ours: Poster, rounds: int) -> Iterator[tuple[str, Row]]:
    items = np.random.default_rng(0).standard_normal((_ITEMS, 1024), np.float32)
    bodies, batch = [*map(npy, items)], npz(**{f"{n}/x": x for n, x in enumerate(items)})
    path = f"{_SOFTMAX}&format=npy"

    def typical(poster: Poster, path: str) -> float:
        return statistics.median(seconds_of(partial(poster.post, path, b)) for b in bodies[:200])

    with _peer("empty_route") as empty_port, _peer("relaying_route") as relaying_port:
        sides = ((ours, path), (Poster(empty_port), "/"), (Poster(relaying_port), "/"))
        call, empty, relayed = _best(rounds, *(partial(typical, *side) for side in sides))
    yield _row("4 KiB softmax / empty FastAPI route", call, empty)
    yield _row("a route that only wakes a worker / empty FastAPI route", relayed, empty)
    times = _best(
        rounds,
        lambda: seconds_of(lambda: [ours.post(path, body) for body in bodies]),
        lambda: seconds_of(lambda: ours.post(_SOFTMAX, batch)),
    )
    yield _row(f"{_ITEMS} calls of 4 KiB / one batch of them", *times)


def rows(threads: int, rounds: int) -> Iterator[tuple[str, Row]]:
    """On a server with its default workers."""
    with tempfile.TemporaryDirectory() as folder, Server(folder, "--threads", threads) as server:
        server.wait_for_all_workers()
        ours = Poster(server.port)
        yield from _large(ours, rounds)
        yield from _small(ours, rounds)

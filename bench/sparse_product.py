"""Sparse times dense, as a program of gather, multiply and sum, against two CSR products."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch

from bench.layers import EDGES, NODES
from bench.measure import compute_seconds, race, resident_call
from tests.support.graphs import graph
from tests.support.layers import layer_inputs
from tests.support.server import Server

WIDTHS = (1, 4, 16, 64, 256)
_PROGRAM = graph(
    "x e s t", "y", rows=("take", "x", "s"), terms=("multiply", "rows", "e"),
    y=("segment_reduce", "terms", "t", {"num_segments": "$nodes"}),
)  # fmt: skip


def _of_width(
    server: Server, width: int, scale: float, skew: float, rounds: int
) -> dict[str, float]:
    nodes, edges = round(NODES * scale), round(EDGES * scale)
    tensors = layer_inputs({"x": ("nodes", width), "e": ("edges", 1)}, nodes, edges, skew=skew)
    del tensors["grad_out"]
    pointers = np.searchsorted(tensors["t"], np.arange(nodes + 1))
    parts = tensors["e"][:, 0], tensors["s"].astype(np.int32), pointers.astype(np.int32)
    in_scipy, x = scipy.sparse.csr_array(parts, (nodes, nodes)), tensors["x"]
    in_torch = torch.sparse_csr_tensor(*map(torch.from_numpy, parts[::-1]), (nodes, nodes))
    dense = torch.from_numpy(x)

    call = resident_call(server, _PROGRAM, tensors, nodes=nodes)
    call()
    expected = in_scipy @ x
    np.testing.assert_allclose(server.fetch("out"), expected, 0, 1e-4 * abs(expected).max())
    peers = {"SciPy": lambda: in_scipy @ x, "CSR": lambda: in_torch @ dense}
    return race(lambda: compute_seconds(call().headers["server-timing"]), peers, 3 * rounds)


def rows(
    server: Server, scale: float, skew: float, rounds: int
) -> Iterator[tuple[str, dict[str, float]]]:
    for width in WIDTHS:
        yield f"width {width}", _of_width(server, width, scale, skew, rounds)

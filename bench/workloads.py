"""The workloads: a call, and the ways that the peers do the same. The fastest way counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch_geometric.utils import softmax as pyg_softmax

from app.tensors import dtype_named

# Takes the tensors by name, and returns what lines up with our `out`.
Peer = Callable[..., Any]


@dataclass
class Workload:
    # An op's name, or a program.
    op: Any
    params: dict[str, Any]
    tensors: dict[str, np.ndarray]
    peers: list[Peer]
    # If set, the first peer gets `values` as a sparse tensor of this shape.
    sparse_shape: tuple[int, ...] | None = None
    jax: Peer | None = None
    # By PyTorch's product of a CSR matrix.
    csr: Peer | None = None


@dataclass
class Maker:
    """`scale` multiplies the first sizes. `skew` is the power of u in floor(buckets * u^skew).

    `groups` puts other ids in place of skewed ones: `one` giant group, or groups of a `single` row.
    """

    scale: float
    skew: float
    rng: np.random.Generator
    groups: str = "skewed"

    def n(self, size: int) -> int:
        return max(round(size * self.scale), 1)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def buckets(self, count: int, usual: int) -> int:
        return count if self.groups == "single" else usual

    def skewed(self, count: int, buckets: int) -> np.ndarray:
        if self.groups == "single":
            return self.rng.permutation(buckets)[:count]
        if self.groups == "one":
            return np.zeros(count, np.int64)
        return (buckets * self.rng.random(count) ** self.skew).astype(np.int64)


def jax_segment_reduce(reduce: str, x: Any, ids: Any, count: int, is_sorted: bool) -> Any:
    import jax

    if reduce == "max":
        top = jax.ops.segment_max(x, ids, count, indices_are_sorted=is_sorted)
        return jax.numpy.where(top == -np.inf, 0, top)
    total = jax.ops.segment_sum(x, ids, count, indices_are_sorted=is_sorted)
    if reduce == "sum":
        return total
    ones = jax.numpy.ones((len(x), *[1] * (x.ndim - 1)), x.dtype)
    return total / jax.ops.segment_sum(ones, ids, count, indices_are_sorted=is_sorted).clip(1)


def jax_segment_softmax(x: Any, ids: Any, count: int, is_sorted: bool) -> Any:
    import jax

    top = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count, indices_are_sorted=is_sorted)
    terms = jax.numpy.exp(x - top[ids])
    return terms / jax.ops.segment_sum(terms, ids, count, indices_are_sorted=is_sorted)[ids]


def dense(op: str, shape: tuple[int, ...], axis: int, make: Maker) -> Workload:
    x = make.normal(make.n(shape[0]), *shape[1:])

    def in_jax(x: Any) -> Any:
        import jax

        return getattr(jax.nn, op)(x, axis)

    peers = [lambda x: getattr(torch, op)(x, axis)]
    return Workload(op, {"axis": axis}, {"x": x}, peers, jax=in_jax)


def sparse(entries: int, dense_shape: tuple[int, ...], axis: int, make: Maker) -> Workload:
    entries = make.n(entries)
    size, drawn = make.n(100_000), 2 * entries
    if make.groups == "skewed":
        cells = make.skewed(drawn, size) * size + make.rng.integers(0, size, drawn)
        # The first distinct cells drawn, so that there are exactly as many entries as stated.
        cells = np.sort(cells[np.sort(np.unique(cells, return_index=True)[1])[:entries]])
    else:
        size = entries
        groups, others = make.skewed(entries, size), make.rng.permutation(size)
        cells = np.sort(groups * size + others if axis else others * size + groups)
    shape = (size, size, *dense_shape)
    tensors = {
        "indices": np.stack(np.divmod(cells, size)),
        "values": make.normal(len(cells), *dense_shape),
        "shape": np.array(shape),
    }
    peers: list[Peer] = [
        lambda values, **_: torch.sparse.softmax(values, axis),
        lambda indices, values, **_: pyg_softmax(values, indices[1 - axis], num_nodes=size),
    ]

    def in_jax(indices: Any, values: Any, **_: Any) -> Any:
        return jax_segment_softmax(values, indices[1 - axis], size, is_sorted=axis == 1)

    return Workload("sparse_softmax", {"axis": axis}, tensors, peers, shape, in_jax)


def gather_elements(make: Maker) -> Workload:
    rows = make.n(4096)
    tensors = {"x": make.normal(rows, 2048), "index": make.rng.integers(0, 2048, (rows, 1024))}
    peers = [lambda x, index: x.gather(1, index)]
    in_jax = lambda x, index: x[np.arange(rows)[:, None], index]  # noqa: E731
    return Workload("gather", {"axis": 1}, tensors, peers, jax=in_jax)


def _by_element(index: Any, like: Any) -> Any:
    """An expanded index, for which PyTorch has a fast path."""
    return index[:, None].expand(-1, like.shape[1])


def gather_rows(make: Maker) -> Workload:
    rows = make.buckets(make.n(500_000), make.n(50_000))
    tensors = {"x": make.normal(rows, 32), "index": make.skewed(make.n(500_000), rows)}
    peers: list[Peer] = [
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.gather(0, _by_element(index, x)),
        lambda x, index: torch.nn.functional.embedding(index, x),
    ]
    return Workload("gather", {}, tensors, peers, jax=lambda x, index: x[index])


def scatter_mean_elements(make: Maker) -> Workload:
    rows = make.n(4096)
    tensors = {
        "x": make.normal(rows, 512),
        "index": make.rng.integers(0, 512, (rows, 1024)),
        "src": make.normal(rows, 1024),
    }
    peers = [lambda x, index, src: x.scatter_reduce(1, index, src, "mean")]

    def in_jax(x: Any, index: Any, src: Any) -> Any:
        import jax

        places = np.arange(rows)[:, None], index
        return x.at[places].add(src) / jax.numpy.ones_like(x).at[places].add(1)

    return Workload("scatter", {"axis": 1, "reduce": "mean"}, tensors, peers, jax=in_jax)


def scatter_rows(reduce: str, make: Maker) -> Workload:
    count = make.n(500_000)
    rows = make.buckets(count, make.n(50_000))
    tensors = {
        "x": make.normal(rows, 32),
        "index": make.skewed(count, rows),
        "src": make.normal(count, 32),
    }
    peers: list[Peer] = [
        lambda x, index, src: x.index_add(0, index, src),
        lambda x, index, src: x.scatter_add(0, _by_element(index, x), src),
    ]
    if reduce == "max":
        peers = [
            lambda x, index, src: x.index_reduce(0, index, src, "amax"),
            lambda x, index, src: x.scatter_reduce(0, _by_element(index, x), src, "amax"),
        ]

    def in_jax(x: Any, index: Any, src: Any) -> Any:
        return x.at[index].max(src) if reduce == "max" else x.at[index].add(src)

    return Workload("scatter", {"reduce": reduce}, tensors, peers, jax=in_jax)


def segment(reduce: str, make: Maker) -> Workload:
    count = make.n(500_000)
    segments = make.buckets(count, make.n(50_000))
    tensors = {"x": make.normal(count, 32), "segment_ids": np.sort(make.skewed(count, segments))}
    # PyTorch halves the gradient of a maximum that equals the 0 which it starts from.
    tensors["x"][tensors["x"] == 0] = 1

    def zeros(x: Any) -> Any:
        return x.new_zeros(segments, x.shape[1])

    def lengths(ids: Any) -> Any:
        return torch.bincount(ids, minlength=segments)

    def by_scatter(x: Any, segment_ids: Any) -> Any:
        index = _by_element(segment_ids, x)
        if reduce == "max":
            return zeros(x).scatter_reduce_(0, index, x, "amax", include_self=False)
        return averaged(zeros(x).scatter_add_(0, index, x), segment_ids)

    def averaged(total: Any, ids: Any) -> Any:
        return total / lengths(ids).clamp(min=1)[:, None] if reduce == "mean" else total

    def by_index(x: Any, segment_ids: Any) -> Any:
        if reduce == "max":
            return zeros(x).index_reduce_(0, segment_ids, x, "amax", include_self=False)
        return averaged(zeros(x).index_add_(0, segment_ids, x), segment_ids)

    def by_segments(x: Any, segment_ids: Any) -> Any:
        counts = lengths(segment_ids)
        pooled = torch.segment_reduce(x, reduce, lengths=counts, unsafe=True)
        return pooled if reduce == "sum" else pooled.masked_fill((counts == 0)[:, None], 0)

    def in_jax(x: Any, segment_ids: Any) -> Any:
        return jax_segment_reduce(reduce, x, segment_ids, segments, is_sorted=True)

    params = {"reduce": reduce, "num_segments": segments}
    return Workload(
        "segment_reduce", params, tensors, [by_scatter, by_index, by_segments], jax=in_jax
    )


def segment_softmax(make: Maker) -> Workload:
    count = make.n(1_000_000)
    segments = make.buckets(count, make.n(100_000))
    tensors = {"x": make.normal(count, 8), "segment_ids": np.sort(make.skewed(count, segments))}
    peers = [lambda x, segment_ids: pyg_softmax(x, segment_ids, num_nodes=segments)]

    def in_jax(x: Any, segment_ids: Any) -> Any:
        return jax_segment_softmax(x, segment_ids, segments, is_sorted=True)

    return Workload("segment_softmax", {}, tensors, peers, jax=in_jax)


def tensordot(make: Maker) -> Workload:
    tensors = {"a": make.normal(make.n(1024), 32, 48), "b": make.normal(48, 1024, 32)}
    peers = [lambda a, b: torch.tensordot(a, b, ([1, 2], [2, 0]))]

    def in_jax(a: Any, b: Any) -> Any:
        import jax

        return jax.numpy.tensordot(a, b, ([1, 2], [2, 0]), precision="highest")

    return Workload("tensordot", {"axes_a": (1, 2), "axes_b": (2, 0)}, tensors, peers, jax=in_jax)


WORKLOADS: dict[str, Callable[[Maker], Workload]] = {
    "softmax-rows": partial(dense, "softmax", (16384, 1024), -1),
    "log-softmax-vocab": partial(dense, "log_softmax", (256, 50257), -1),
    "softmax-channels": partial(dense, "softmax", (32, 21, 128, 128), 1),
    "sparse-rows": partial(sparse, 2_000_000, (), 1),
    "sparse-columns": partial(sparse, 2_000_000, (), 0),
    "sparse-hybrid": partial(sparse, 1_000_000, (8,), 1),
    "gather-elements": gather_elements,
    "gather-rows": gather_rows,
    "scatter-mean-elements": scatter_mean_elements,
    "scatter-sum-rows": partial(scatter_rows, "sum"),
    "scatter-max-rows": partial(scatter_rows, "max"),
    "segment-sum": partial(segment, "sum"),
    "segment-mean": partial(segment, "mean"),
    "segment-max": partial(segment, "max"),
    "segment-softmax": segment_softmax,
    "tensordot": tensordot,
}


def build(name: str, make: Maker, dtype: str, index_dtype: str = "int64") -> Workload:
    return in_dtypes(WORKLOADS[name](make), dtype, index_dtype)


def in_dtypes(workload: Workload, dtype: str, index_dtype: str) -> Workload:
    for key, array in workload.tensors.items():
        if array.dtype.kind == "f":
            workload.tensors[key] = array.astype(dtype_named(dtype), copy=False)
        elif key != "shape":
            workload.tensors[key] = array.astype(index_dtype, copy=False)
    return workload

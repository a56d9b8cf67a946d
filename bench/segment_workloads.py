"""Workloads for the segment ops that PyTorch lacks, against the best ways to write them in it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch_geometric.utils import scatter as pyg_scatter

from bench.workloads import Maker, Peer, Workload

# A compiler unrolls the loop over the segments, which takes too long for more.
_MOST_PIECES_COMPILED = 64


def _rows(make: Maker, rows: int, segments: int, *features: int) -> tuple[dict[str, Any], int]:
    count = make.n(rows)
    segments = make.buckets(count, segments)
    ids = np.sort(make.skewed(count, segments))
    return {"x": make.normal(count, *features), "segment_ids": ids}, segments


def std(make: Maker) -> Workload:
    """Each peer takes the mean first: the mean square less the squared mean loses its digits."""
    tensors, segments = _rows(make, 500_000, make.n(50_000), 32)

    def rooted(where: Any, variance: Any) -> Any:
        return where(variance > 0, where(variance > 0, variance, 1) ** 0.5, 0)

    def by_scatter(x: Any, segment_ids: Any) -> Any:
        mean = partial(pyg_scatter, index=segment_ids, dim_size=segments, reduce="mean")
        deviation = x - mean(x.detach()).index_select(0, segment_ids)
        return rooted(torch.where, mean(deviation * deviation))

    def in_jax(x: Any, segment_ids: Any) -> Any:
        import jax

        total = partial(_in_jax("sum", segments), segment_ids=segment_ids)
        rows = jax.numpy.maximum(total(jax.numpy.ones_like(x[:, :1])), 1)
        deviation = x - jax.lax.stop_gradient(total(x) / rows)[segment_ids]
        return rooted(jax.numpy.where, total(deviation * deviation) / rows)

    params = {"reduce": "std", "num_segments": segments}
    return Workload("segment_reduce", params, tensors, [by_scatter], jax=in_jax)


def logsumexp(make: Maker) -> Workload:
    tensors, segments = _rows(make, 500_000, make.n(50_000), 32)

    def by_scatter(x: Any, segment_ids: Any) -> Any:
        pool = partial(pyg_scatter, index=segment_ids, dim_size=segments)
        top = pool(x.detach(), reduce="max")
        return pool((x - top.index_select(0, segment_ids)).exp()).log() + top

    def in_jax(x: Any, segment_ids: Any) -> Any:
        import jax

        top = _in_jax("max", segments)(jax.lax.stop_gradient(x), segment_ids)
        total = _in_jax("sum", segments)(jax.numpy.exp(x - top[segment_ids]), segment_ids)
        return jax.numpy.log(total) + top

    params = {"reduce": "logsumexp", "num_segments": segments}
    return Workload("segment_reduce", params, tensors, [by_scatter], jax=in_jax)


def _in_jax(reduce: str, segments: int) -> Peer:
    import jax

    pool = getattr(jax.ops, f"segment_{reduce}")
    return partial(pool, num_segments=segments, indices_are_sorted=True)


def topk(make: Maker) -> Workload:
    tensors, segments = _rows(make, 1_000_000, make.n(20_000))
    k = 8

    def leaders(x: Any, segment_ids: Any, order: Any) -> Any:
        """`order` lists the rows by segment, and then by value."""
        lengths = torch.zeros(segments, dtype=torch.int64).index_add_(
            0, segment_ids, torch.ones_like(order)
        )
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(k)
        values = x[order[places.clamp(max=len(x) - 1)]]
        return values.masked_fill(torch.arange(k) >= lengths[:, None], -math.inf)

    def by_two_sorts(x: Any, segment_ids: Any) -> Any:
        """As PyG's top-k pooling does."""
        by_value = x.detach().argsort(descending=True, stable=True)
        return leaders(x, segment_ids, by_value[segment_ids[by_value].argsort(stable=True)])

    def by_one_sort(x: Any, segment_ids: Any) -> Any:
        """The id and the value's bits make one integer, which PyTorch sorts by radix."""
        bits = x.detach().float().view(torch.int32).long()
        falling = torch.where(bits < 0, bits + (1 << 32), (1 << 31) - 1 - bits)
        return leaders(x, segment_ids, (segment_ids.long() << 32 | falling).argsort(stable=True))

    def in_jax(x: Any, segment_ids: Any) -> Any:
        import jax

        xp = jax.numpy
        order = xp.lexsort((-jax.lax.stop_gradient(x), segment_ids))
        offsets = xp.searchsorted(segment_ids, xp.arange(segments + 1))
        places = offsets[:-1, None] + xp.arange(k)
        return xp.where(places < offsets[1:, None], x[order[places.clip(max=len(x) - 1)]], -xp.inf)

    peers: list[Peer] = [by_two_sorts, by_one_sort]
    params = {"k": k, "num_segments": segments}
    return Workload("segment_topk", params, tensors, peers, jax=in_jax)


def matmul(types: int, features: int, make: Maker) -> Workload:
    """The ids are sorted, and the peers are told each segment's length: their best case."""
    count = make.n(12_800_000 // features)
    # A matrix for each row would not fit.
    ids = np.sort(make.skewed(count, make.buckets(count, types)) % types)
    lengths = np.bincount(ids, minlength=types).tolist()
    tensors = {
        "x": make.normal(count, features),
        "segment_ids": ids,
        "weight": make.normal(types, features, features),
    }

    def by_pieces(x: Any, segment_ids: Any, weight: Any) -> Any:
        return torch.cat([a @ b for a, b in zip(x.split(lengths), weight.unbind(), strict=True)])

    # Or each segment is padded to whole blocks of rows, and all blocks make one batched product.
    block = 4 * features
    blocks = -(-np.array(lengths) // block)
    shifts = block * (blocks.cumsum() - blocks) - (np.cumsum(lengths) - lengths)
    places, owners = np.arange(count) + shifts[ids], np.repeat(np.arange(types), blocks)
    torch_places, torch_owners = torch.from_numpy(places), torch.from_numpy(owners)

    def by_blocks(x: Any, segment_ids: Any, weight: Any) -> Any:
        padded = x.new_zeros(len(owners) * block, features).index_copy_(0, torch_places, x)
        out = padded.view(-1, block, features).bmm(weight.index_select(0, torch_owners))
        return out.view(-1, features).index_select(0, torch_places)

    def in_jax(x: Any, segment_ids: Any, weight: Any) -> Any:
        import jax

        if types <= _MOST_PIECES_COMPILED:
            pieces = jax.numpy.split(x, np.cumsum(lengths[:-1]))
            return jax.numpy.concat([a @ b for a, b in zip(pieces, weight, strict=True)])
        padded = jax.numpy.zeros((len(owners) * block, features), x.dtype)
        padded = padded.at[places].set(x, indices_are_sorted=True, unique_indices=True)
        return (padded.reshape(-1, block, features) @ weight[owners]).reshape(-1, features)[places]

    pieces = by_pieces if types <= _MOST_PIECES_COMPILED else torch.compiler.disable(by_pieces)
    return Workload("segment_matmul", {}, tensors, [pieces, by_blocks], jax=in_jax)


WORKLOADS: dict[str, Callable[[Maker], Workload]] = {
    "segment-std": std,
    "segment-logsumexp": logsumexp,
    "segment-topk": topk,
    "segment-matmul-few": partial(matmul, 16, 128),
    "segment-matmul-many": partial(matmul, 2000, 32),
}

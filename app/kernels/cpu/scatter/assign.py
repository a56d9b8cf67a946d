"""Scatter where the last writer wins. Values are only moved."""

from app.kernels.cpu import indices
from app.kernels.cpu.gather import gather
from app.kernels.cpu.indices import resolve
from app.kernels.cpu.lang import Bytes, Indices, Items, Work, claims, copy_bytes, kernel
from app.kernels.cpu.team import Team, rows_in_chunk
from app.kernels.interface import Scatter
from app.tensors import pieces


def assign_rows(team: Team, job: Scatter) -> None:
    outer, count, width = job.src.shape
    positions, _ = indices.wrapped(team, job.index, job.size, job.padded)
    # `count` and `size` stand for none, which a padded gather reads as 0.
    writers, kept = team.empty((1, job.size, 1)), team.empty((1, job.size, 1))
    won = team.empty((1, count, 1))
    team.launch(_find_writers, 1, positions, count, job.size, writers, won, kept)
    if job.out is not None:
        per_chunk = rows_in_chunk(width)
        team.launch(
            _write_rows, pieces(outer * job.size, per_chunk), writers, job.src, job.base, job.out,
            outer * job.size, job.size, count, width * job.src.itemsize, per_chunk,
        )  # fmt: skip
    for result, index in ((job.grad_src, won), (job.grad_base, kept)):
        if result is not None and job.grad_out is not None:
            gather(team, job.grad_out, index, result, padded=True)


@kernel
def _find_writers(
    work: Work, positions: Indices, count: int, size: int,
    writers: Indices, won: Indices, kept: Indices,
) -> None:  # fmt: skip
    for position in range(size):
        writers[position] = count
        kept[position] = position
    for i in range(count - 1, -1, -1):
        position = positions[i]
        won[i] = size
        if writers[position] == count:
            writers[position], won[i], kept[position] = i, position, size


@kernel
def _write_rows(
    work: Work, writers: Indices, src: Bytes, base: Bytes, out: Bytes,
    rows: int, size: int, count: int, row_bytes: int, per_chunk: int,
) -> None:  # fmt: skip
    """A thread owns rows of the result."""
    for chunk in claims(work):
        for row in range(chunk * per_chunk, min((chunk + 1) * per_chunk, rows)):
            writer = writers[row % size]
            if writer == count:
                source = base + row * row_bytes
            else:
                source = src + (row // size * count + writer) * row_bytes
            copy_bytes(source, out + row * row_bytes, row_bytes)


@kernel
def assign_lanes(
    work: Work, lanes: int, per_chunk: int, size: int, count: int,
    index: Indices, index_step: int, padded: bool, rule: int,
    src: Items, base: Items, out: Items, grad_out: Items, grad_base: Items, grad_src: Items,
    unclaimed: Items,
) -> None:  # fmt: skip
    """A thread owns whole lanes. Going backwards, the first writer met takes the gradient away."""
    for chunk in claims(work):
        for lane in range(chunk * per_chunk, min((chunk + 1) * per_chunk, lanes)):
            picks, at, here = index + lane * index_step, lane * size, lane * count
            if out:
                for position in range(size):
                    out[at + position] = base[at + position]
                for i in range(count):
                    position = resolve(work, picks[i], size, padded)
                    if position < size:
                        out[at + position] = src[here + i]
            if grad_out:
                left = grad_base + at if grad_base else unclaimed
                for position in range(size):
                    left[position] = grad_out[at + position]
                for i in range(count - 1, -1, -1):
                    position = resolve(work, picks[i], size, padded)
                    if position < size:
                        if grad_src:
                            grad_src[here + i] = left[position]
                        left[position] = 0

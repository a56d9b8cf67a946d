"""Seeded random calls, from tiny ones to those that kernels split and stream.

Each op has a sampler in tests/samples, and the generic tests hold it to all that its record says.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from app.ops import OPS
from app.ops.record import Role
from app.tensors import dtype_named, is_float
from tests.support.compute import run


class Sample(NamedTuple):
    op: str
    tensors: dict
    params: dict

    def run(self, device="cpu", **options):
        return run(self.op, self.tensors, device, **options, **self.params)

    def replacing(self, **tensors):
        return self._replace(tensors=self.tensors | tensors)


class Draw:
    """`wild` adds ties, zeros, infinities and NaN. `large` makes one axis long."""

    def __init__(self, seed, dtype="float64", wild=False, large=False):
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype_named(dtype)
        self.wild = wild
        self.large = large

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, ranks=(1, 2, 3, 4)):
        rank = self.pick(*ranks)
        sizes = (1, 2, 3, 5, 8, 9, 17, 32, 67) if self.wild or self.large else (1, 2, 3, 4)
        shape = [self.pick(*sizes[: 12 - 2 * rank]) for _ in range(rank)]
        if self.wild and rank and self.rng.random() < 0.05:
            shape[self.rng.integers(rank)] = 0
        elif self.large and rank:
            axis = self.rng.integers(rank)
            shape[axis] = 1
            shape[axis] = self.pick(150_000, 300_032, 1_100_000) // int(np.prod(shape))
        return tuple(shape)

    def rows(self, width, ranks=(0, 1, 2)):
        """The axes before a last one of this size, so that a large call is of the usual size."""
        shape = self.shape(ranks)
        return tuple(size // width if size > 1000 else size for size in shape)

    def axis(self, rank):
        return int(self.rng.integers(-max(rank, 1), max(rank, 1)))

    def values(self, shape):
        if not is_float(self.dtype):
            limits = np.iinfo(self.dtype)
            low, high = self.pick((limits.min, limits.max), (0, 3))
            return self.rng.integers(low, high, shape, self.dtype, endpoint=True)
        values = np.asarray(self.rng.standard_normal(shape) * self.pick(1, 3))
        if self.wild:
            values = self.pick(values, np.asarray(values.round()))
            for special in (-np.inf, np.inf, np.nan):
                share = self.pick(0, 0, 0, 0.02, 0.9 if special < 0 else 0)
                values[self.rng.random(shape) < share] = special
        return values.astype(self.dtype)

    def ids(self, count, size, wrap=False):
        """Below `size`: uniform, skewed or all alike, sorted or not, in any integer type."""
        ids = (size * self.rng.random(count) ** self.pick(1, 3, 50)).astype(np.int64)
        if ids.ndim and self.pick(True, False):
            ids.sort()
        if wrap and self.pick(True, False):
            return np.asarray(ids - size * self.rng.integers(0, 2, ids.shape))
        narrow = np.int32 if size < 2**31 else np.int64
        return np.asarray(ids, self.pick(np.int64, np.int64, narrow, np.min_scalar_type(size)))

    def reach(self, size):
        return int(self.rng.integers(1, 2 * size + 2)) if size else 0

    def stretchable(self, shape):
        """A shape that broadcasts to this one."""
        sizes = tuple(self.pick(1, size, size) for size in shape)
        return self.pick(shape, sizes, sizes, sizes[1:], ())


def largest(array):
    magnitudes = np.abs(array.astype(np.float64))
    return magnitudes[np.isfinite(magnitudes)].max(initial=0)


# Where terms of both signs are added, the error follows their size and not the sum's. A `scale`
# gives that size, for one result of a sample.


def nothing_cancels(sample, name, expected):
    return 0


def of_the_result(sample, name, expected):
    return largest(expected)


def of_all_tensors(sample, name, expected):
    floats = [each for each in sample.tensors.values() if is_float(each.dtype)]
    return max(map(largest, (expected, *floats)))


def of_the_terms(sample, name, expected):
    """The same result, with the signs of all values taken away."""
    tensors = {n: np.abs(t) if is_float(t.dtype) else t for n, t in sample.tensors.items()}
    return largest(sample.replacing(**tensors).run("numpy")[name])


class Sampler(NamedTuple):
    op: str
    make: Callable
    scale: Callable
    # Whether its draws may hold ties, infinities and NaN.
    wild: bool
    # Whether its derivatives are those that finite differences give.
    smooth: bool
    # Its record admits integers only so that it can refuse them in its own words.
    floats_only: bool

    def takes(self, dtype):
        if self.floats_only and not is_float(dtype_named(dtype)):
            return False
        values = [each for each in OPS[self.op].tensors.values() if each.role is Role.VALUE]
        return all(dtype in each.dtypes for each in values) if values else dtype == "float64"

    def sample(self, seed, dtype="float64", wild=False, large=False):
        """With a `grad_out`, if the call has gradients."""
        draw = Draw(seed, dtype, wild and self.wild, large)
        return with_gradient(draw, Sample(self.op, *self.make(draw, self.op)))


SAMPLERS = {}


def sampler(*ops, scale=nothing_cancels, wild=True, smooth=True, floats_only=False):
    """Registers `make(draw, op)`, which gives the tensors and the parameters of a valid call."""

    def register(make):
        for op in ops:
            assert op not in SAMPLERS, f"{op} has two samplers"
            SAMPLERS[op] = Sampler(op, make, scale, wild, smooth, floats_only)
        return make

    return register


def with_gradient(draw, sample):
    op = OPS[sample.op]
    if not (op.differentiable and any(is_float(t.dtype) for t in sample.tensors.values())):
        return sample
    (out,) = sample.run("numpy", outputs=op.results[:1]).values()
    if not is_float(out.dtype):
        return sample
    return sample.replacing(grad_out=draw.rng.standard_normal(out.shape).astype(draw.dtype))

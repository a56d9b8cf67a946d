"""What every back end provides.

An array may lie on a device: then it has NumPy's attributes and views, but only primitives can
read it. Arrays are C-contiguous unless a method says otherwise.

Results go into arrays that the caller gives, which hold old bytes: a primitive writes every
element. A result given as None is not wanted.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from app.kernels.loops import Index, Loop
from app.kernels.maps import Map
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import Array, DType, Shape, TensorSpec

Reduce = Literal["assign", "sum", "mean", "prod", "max", "min"]
# Gives the memory for a result, by its name.
Place = Callable[[str, TensorSpec], Array]
# Gives a number as a 0-d array on the host, from a call's arguments.
Variable = Callable[[Mapping[str, Any]], Array]

# A tensor of so many elements is not worth a second thread.
SMALL = 1 << 16

_POLL_SECONDS = 0.01


class Cancelled(Exception):
    """The call's cancel flag was raised."""


class DeviceLost(Exception):
    """The device's context is spoiled, which only a new process mends."""


class OutOfRange(Exception):
    """An index is outside [-n, n). Nothing was read or written through it."""


class Signal(IntEnum):
    """The slots of `Resources.signals`."""

    # Set from outside at any time. Kernels look at it between chunks.
    CANCEL = 0
    # Set by a back end while it compiles, which it cannot interrupt and should not lose.
    COMPILING = 1
    # Set from outside while another user waits for the device. See `Resources.give_way`.
    GIVE_WAY = 2


@dataclass(frozen=True)
class Resources:
    """What one call is granted. `signals` may be shared with the process that watches over it."""

    memory: Memory
    threads: int = 1
    signals: Array = field(default_factory=lambda: np.zeros(len(Signal), np.int64))
    memos: Memos = field(default_factory=Memos)
    # Lets other calls use the device, and returns when it is this call's turn again.
    pause: Callable[[], None] = lambda: None

    def stop_if_cancelled(self) -> None:
        if self.signals[Signal.CANCEL]:
            raise Cancelled

    def give_way(self) -> None:
        """Call this between the parts of long work. It also stops a call that is cancelled.

        Other calls may run in here, on other threads, though never two at once. They can start only
        after the work that this call has queued on the device, so queue little ahead.
        """
        if self.signals[Signal.GIVE_WAY]:
            self.pause()
        self.stop_if_cancelled()

    def giving_way_during(self, work: Callable[[], bytes]) -> bytes:
        """Runs a compiler on a thread, so that other calls can use the device meanwhile."""
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(work)
            while not wait([running], _POLL_SECONDS).done:
                if self.signals[Signal.GIVE_WAY]:
                    self.pause()
            return running.result()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self.signals[Signal.COMPILING] = True
        try:
            yield
        finally:
            self.signals[Signal.COMPILING] = False


# The bits of `Softmax.form`.
LOG, SAVED, ZERO_MASKED, GRADIENT = 1, 2, 4, 8


class Softmax(NamedTuple):
    """One softmax, its gradient, or both. All arrays have one shape and one float dtype."""

    x: Array
    out: Array | None
    grad_out: Array | None
    grad_x: Array | None
    log: bool = False
    zero_masked: bool = False
    # `x` is the result of an earlier forward pass, and only the gradient is wanted.
    saved: bool = False

    @property
    def form(self) -> int:
        gradient = self.grad_x is not None
        return (
            LOG * self.log
            | SAVED * self.saved
            | ZERO_MASKED * self.zero_masked
            | GRADIENT * gradient
        )

    def reshaped(self, shape: Shape) -> "Softmax":
        arrays: list[Any] = [
            None if each is None else each.reshape(shape)
            for each in (self.x, self.out, self.grad_out, self.grad_x)
        ]
        return Softmax._make((*arrays, *self[4:]))


@dataclass(frozen=True)
class Scatter:
    """Reduce `src` (outer, m, inner) into `size` positions along the middle axis.

    `index` is int64 and has the shape of `src`, or (1, m, 1) for whole slices. `base`, `out`,
    `grad_out` and `grad_base` are (outer, size, inner). A position that nothing is written to keeps
    `base`, or is 0 without one. With `padded`, an index equal to `size` writes nowhere.
    """

    reduce: Reduce
    size: int
    index: Array
    src: Array
    out: Array | None
    base: Array | None = None
    grad_out: Array | None = None
    grad_base: Array | None = None
    grad_src: Array | None = None
    include_self: bool = False
    split_ties: bool = True
    padded: bool = False

    @property
    def reads_values(self) -> bool:
        """The gradients of a sum or a mean follow from the index alone."""
        return self.out is not None or self.reduce not in ("sum", "mean")

    @property
    def is_a_gather(self) -> bool:
        """Only `grad_src` is wanted, and it is `grad_out` at the index."""
        return self.reduce == "sum" and self.out is None and self.grad_base is None


class Classes(NamedTuple):
    """Equal items put in classes: the first item of each class, and the class of each item."""

    first: Array
    inverse: Array


class Backend(Protocol):
    @property
    def memos(self) -> Memos: ...

    def session(self) -> AbstractContextManager[None]:
        """Around all of a call's work. It may raise `DeviceLost`."""

    def stop_if_cancelled(self) -> None: ...

    def upload(self, host: Array) -> Array:
        """An input, where the primitives can read it."""

    def fetch(self, array: Array) -> Array:
        """An array's values on the host, for small things and for error messages."""

    def counterpart(self, host: Array) -> Array:
        """Where to compute a result that `download` then brings to `host`."""

    def download(self, array: Array, host: Array) -> None: ...

    def zero(self, array: Array) -> None: ...

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Working memory, held against the call's limit."""

    def copy(self, source: Array, target: Array) -> None:
        """Broadcast and convert `source` into `target`. Both may have any strides.

        A float becomes an integer by cutting toward 0 and clamping, and NaN becomes 0.
        """

    def map(
        self, kernel: Map, sizes: Shape, constants: Sequence[int],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        """Over these sizes, none of them 0. An array counts only as its elements, in order."""

    def total(self, x: Array, out: Array, mean: bool, factors: Array | None) -> None:
        """Sum floats (outer, n, inner), not empty, into (outer, inner). `factors` multiply them."""

    def bounds(self, index: Array) -> tuple[int, int]:
        """The least and the greatest value of an integer array that is not empty."""

    def locate(
        self, index: Array, space: Shape, axis: int, shape: Shape, ignore: int | None
    ) -> Array:
        """Flat positions in an array of the shape `space`, for an index stretched to `shape`.

        Off `axis` an element's own coordinate counts, or 0 where `space` has size 1. The index has
        been checked. Negative values wrap, and `ignore` gives the position just past the end.
        """

    def gather(self, x: Array, index: Array, out: Array, padded: bool = False) -> None:
        """Pick from `x` (outer, n, inner) along the middle axis; `index` is as in `Scatter`.

        With `padded`, an index equal to n gives 0. Raises `OutOfRange`.
        """

    def scatter(self, job: Scatter) -> None:
        """Raises `OutOfRange`."""

    def softmax(self, job: Softmax) -> None:
        """Normalise (outer, n, inner) arrays along the middle axis."""

    def grouped_softmax(self, job: Softmax, keys: Array) -> None:
        """Normalise (n, width) arrays over the rows whose columns of `keys` (k, n) are equal."""

    def duplicates(self, keys: Array) -> Classes | None:
        """The equal columns of `keys` (k, n), by first occurrence; None if all differ."""

    def rank(self, ids: Array) -> tuple[Classes, Array]:
        """The equal integers, strings or times of `ids` (n,), in sorted order, and their counts."""

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        """For float32 or float64 matrices, or equal stacks of them. None is empty.

        `a` and `b` may be views with their last two axes swapped.
        """

    def label_rows(self, offsets: Array, ids: Array) -> None:
        """Each row's segment, from int64 offsets that rise from 0 to the rows, at least one."""

    # These three take no empty array. Their int64 `ids` have been checked, and name a segment of
    # `out` or `weight`. With `padded` they may name the one past the last, which counts nowhere.

    def top_rows(self, x: Array, ids: Array, out: Array, smallest: bool, padded: bool) -> None:
        """The rows of each segment's k greatest values, or smallest, with n in place of none.

        `x` (n, width) is float32, float64 or int64, and `out` is (segments, k, width), where k or
        the width is 1. NaN comes first, and so does the earlier of equal rows.
        """

    def segment_matmul(self, x: Array, ids: Array, weight: Array, out: Array, padded: bool) -> None:
        """Row i is `x[i] @ weight[ids[i]]`, in float32 or float64."""

    def segment_outer(self, x: Array, y: Array, ids: Array, out: Array, padded: bool) -> None:
        """Matrix s is `x[ids == s].T @ y[ids == s]`, in float32 or float64."""


class FusingBackend(Backend, Protocol):
    """One that has loops. For any other, such as the reference, no plan holds a loop."""

    def loop(
        self, kernel: Loop, rows: int, constants: Sequence[int], indices: Sequence[Index],
        inputs: Sequence[Array], outputs: Sequence[Array],
    ) -> None:  # fmt: skip
        """Over 2 to 2^31 rows. Raises `OutOfRange`."""


class Prepared(NamedTuple):
    """A launch that one thread does whole. `kernel` and `source_of` are the back end's own."""

    kernel: Any
    source_of: Callable[[Any], str]
    words: Sequence[Any]


class PreparingBackend(Backend, Protocol):
    """One whose kernels take a row of 64-bit words, which can be laid out long before a call.

    Sizes and addresses are given as placeholders, and come back among the words. A prepared launch
    gives the same bits as a plain one, if each of its tensors has 1 to `SMALL` elements.
    """

    def prepare_map(
        self, kernel: Map, sizes: Sequence[Any], constants: Sequence[int], addresses: Sequence[Any]
    ) -> Prepared: ...

    def prepare_product(
        self, dtype: DType, flip_a: bool, flip_b: bool,
        sizes: Sequence[Any], addresses: Sequence[Any],
    ) -> Prepared:  # fmt: skip
        """`sizes` are the stacked matrices, and the rows, columns and terms of each."""

    def run_prepared(self, prepared: Prepared, words: int) -> None:
        """`words` is the address of its words, with the placeholders filled in."""


class GpuBackend(Backend, Protocol):
    """One that has memory of its own, and launches that are cheaper to replay than to work out."""

    def lasting(self, shape: Shape, dtype: DType) -> Array:
        """Memory for a result that is kept after the call."""

    def variable(self, number: Variable, arguments: Mapping[str, Any]) -> Array:
        """`number(arguments)` on the device. A replay works it out from its own arguments."""

    def repeated(
        self, call: Hashable, arguments: Mapping[str, Any], tensors: Mapping[str, Array],
        place: Place, compute: Callable[[Mapping[str, Array], Place], dict[str, Array]],
    ) -> dict[str, Array]:  # fmt: skip
        """`compute(tensors, place)`, or the launches that it made before for an equal `call`.

        `call` stands for all that it depends on, but for the values of tensors and of variables.
        """


def reshaped(array: Array | None, shape: Shape) -> Array | None:
    return None if array is None else array.reshape(shape)

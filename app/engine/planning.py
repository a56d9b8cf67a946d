"""All that can be known of a call before its data is read: its mistakes and its results' shapes."""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

from app.cache import WeighedCache
from app.engine.calls import Call, Signature, build
from app.engine.differentiate import Stop
from app.engine.program import Step, blamed
from app.errors import Problem
from app.graph.core import RESHAPE, Graph, RuntimeScalar
from app.graph.products import PRODUCT
from app.graph.sizes import Dims, Sizes, Values, count_of, evaluated
from app.ops.record import Specs
from app.tensors import DType, TensorSpec, span_of

# Of one signature, each for sizes that meet other guards.
MOST_VARIANTS = 8
# What `debug=profile` adds to the results: a row for each launch. No output's name has a colon.
PROFILE = {
    f"profile:{column}": TensorSpec(np.dtype(dtype), (0,), open_axes=(0,))
    for column, dtype in {"kernel": "U1", "steps": "U1", "seconds": "f8", "bytes": "i8"}.items()
}


class Outline(NamedTuple):
    """A plan less its sizes. It is small however long the program is, and can be pickled."""

    sizes: Sizes
    # Each result's place in `kinds`. A training step has many results, but few shapes.
    results: dict[str, int]
    kinds: list[tuple[DType, Dims]]
    returned: list[str]
    # How many of each kind are kept.
    kept: Counter[int]
    same_rows: Collection[str]
    runtime_scalars: dict[RuntimeScalar, Step]
    steps: int
    # By the slot of a count of elements: the bytes that are read, written, or multiplied for each.
    moved: Counter[int]
    multiplied: Counter[int]


class Work(NamedTuple):
    """Roughly what a call takes, for the choice of a device."""

    steps: int
    moved_bytes: int
    multiplied_bytes: int


class Plan:
    """Callers must not change it."""

    def __init__(
        self, signature: Signature, specs: Specs, outline: Outline, values: Values
    ) -> None:
        self.signature, self.inputs = signature, specs
        self.outline, self._values = outline, values
        kinds = [_spec_of(dtype, evaluated(shape, values)) for dtype, shape in outline.kinds]
        # What is returned, in the reply's order, and then what is kept.
        self.results = {name: kinds[place] for name, place in outline.results.items()}
        self.returned = {name: self.results[name] for name in outline.returned}
        if signature.call.debug == "profile":
            self.results |= PROFILE
            self.returned |= PROFILE
        # Each spec among what is kept, with the number of results that have it.
        self.kept = [(kinds[place], count) for place, count in outline.kept.items()]
        # No less than the bytes of all results, even if each size of 0 were 1.
        self.span = len(self.results) * max(
            [span_of(s.shape) * s.dtype.itemsize for s in kinds], default=0
        )
        # Whether the op's rule gives all that is returned one first axis.
        self.shares_rows = all(spec.rank for spec in self.returned.values()) and (
            len(self.returned) == 1 or all(name in outline.same_rows for name in self.returned)
        )

    @property
    def work(self) -> Work:
        """Derivatives count as twice the work of the value."""
        outline = self.outline
        passes = 3 if any(name.startswith(("grad_", "tangent_")) for name in self.results) else 1
        moved, multiplied = (
            passes * sum((self._values[slot] or 0) * each for slot, each in counts.items())
            for counts in (outline.moved, outline.multiplied)
        )
        return Work(outline.steps, moved, multiplied)


def _spec_of(dtype: DType, sizes: tuple[int | None, ...]) -> TensorSpec:
    if None not in sizes:
        return TensorSpec(dtype, sizes)  # type: ignore[arg-type]
    open_axes = tuple(axis for axis, size in enumerate(sizes) if size is None)
    return TensorSpec(dtype, tuple(size or 0 for size in sizes), open_axes)


# By the tensors of their calls. Some 30 MB at most.
_OUTLINES: WeighedCache[tuple[Outline, ...]] = WeighedCache(60_000)


def plan(call: Call, specs: Specs, stop: Stop = lambda: None, made: Outline | None = None) -> Plan:
    """For tensors whose names the op or the program knows. `stop` may raise, to end the work.

    `made` is the outline that another process has made for this very call.
    """
    signature = Signature(call, specs)
    known = _OUTLINES.get(signature.key) or ()
    for outline in known:
        if (values := outline.sizes.evaluate(signature.sizes)) is not None:
            break
    else:
        if made is None:
            stop()
        outline = made or _outline_of(signature, stop)
        values = outline.sizes.evaluate(signature.sizes)
        assert values is not None
        variants = (outline, *known)[:MOST_VARIANTS]
        _OUTLINES.put(
            signature.key, variants, len(variants) * (8 + len(specs) + len(outline.results))
        )
    for scalar, step in outline.runtime_scalars.items():
        try:
            scalar.of(signature.values)
        except Problem as problem:
            raise blamed(problem, step) from None
    return Plan(signature, specs, outline, values)


def _outline_of(signature: Signature, stop: Stop) -> Outline:
    graph = Graph(measure=lambda node, number: None)
    results, same_rows = build(graph, signature, stop, differentiates=False)
    moved, multiplied = Counter[int](), Counter[int]()
    for node in graph.nodes:
        if node.origin is None or node.primitive is RESHAPE:
            continue
        for value in (*node.inputs, *node.results):
            moved[graph.sizes.of(count_of(value.shape)).slot] += value.dtype.itemsize
        if node.primitive is PRODUCT:
            a, out = node.operand(0), node.results[0]
            count = count_of(a.shape) * out.shape[-1]
            multiplied[graph.sizes.of(count).slot] += out.dtype.itemsize
    steps = len({id(node.origin) for node in graph.nodes if node.origin is not None})
    places, kinds, known = {}, list[tuple[DType, Dims]](), dict[Hashable, int]()
    for name, value in results.items():
        key = (value.dtype, *(graph.sizes.of(size).slot for size in value.shape))
        places[name] = known.setdefault(key, len(kinds))
        if places[name] == len(kinds):
            kinds.append((value.dtype, value.shape))
    kept = set(signature.call.kept)
    returned = [name for name in results if name not in kept]
    counts = Counter(places[name] for name in kept)
    return Outline(
        graph.sizes,
        places,
        kinds,
        returned,
        counts,
        same_rows,
        {scalar: step for scalar, step in graph.runtime_scalars.items() if scalar.convert},
        steps,
        moved,
        multiplied,
    )

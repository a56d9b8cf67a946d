"""A `keep` tuple that is shorter than the results. Release 1 lets it stand for the first ones."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradwire._calls import Callee, Params, Tensors
from gradwire._errors import NotFound
from gradwire._nesting import Layout
from gradwire._tensors import Tensor, name_for


def is_short(layout: Layout, keep: Any) -> bool:
    if isinstance(layout, tuple) and isinstance(keep, tuple | list):
        return len(keep) < len(layout) or any(map(is_short, layout, keep))
    if isinstance(layout, dict) and isinstance(keep, Mapping):
        return any(
            is_short(part, keep.get(key)) for key, part in layout.items() if type(part) is not str
        )
    return False


def refuse_a_shift(
    callee: Callee, tensors: Tensors, params: Params, keep: Mapping[str, Tensor | str]
) -> None:
    """With `keep=(w,)` for the results `(loss, w)`, the loss would replace the weights."""
    results = callee.call(tensors, {**params, "ttl": None, "outputs": None, "dry_run": True})
    for result, target in keep.items():
        with suppress(NotFound):
            held = Tensor(callee.transport, name_for(callee.transport, target)).info()
            fitting = [name for name, spec in results.items() if spec.shape == held.shape]
            if fitting and len(shape := results[result].shape) != len(held.shape):
                raise TypeError(
                    f"keep has too few entries, so {result} of shape {shape} would replace "
                    f"{held.name}, which has the shape of {fitting[0]}: write None for each "
                    "result that is left out"
                )

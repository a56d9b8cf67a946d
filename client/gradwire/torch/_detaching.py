"""Keeps `detach`, `.data` and `no_grad` right where a model also writes in place.

A detached tensor shares its values with the original, but each has a gradient of its own. An
exported graph has one tensor for both, and no trace of `no_grad`. So here a detached tensor is a
copy, and each write to one of the two is repeated on the other.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# These change a tensor in place, but none of its values.
_KEEPING_VALUES = (
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_",
    "requires_grad_", "share_memory_",
)  # fmt: skip
_ASSIGNING = (
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__",
    "__imod__", "__ipow__",
)  # fmt: skip


@torch.library.custom_op("gradwire::with_values", mutates_args=())
def _with_values(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Stands for these values, whose gradient goes to `x`."""
    raise NotImplementedError("only a server computes this")


_with_values.register_fake(lambda x, values: torch.empty_like(x))


class Detacher:
    def __init__(self) -> None:
        # Each is a tensor and its detached copy.
        self._pairs: list[list[torch.Tensor]] = []

    def detach(self, x: torch.Tensor) -> torch.Tensor:
        if not _is_traced_float(x):
            return x.detach()
        self._pairs.append([x, copy := x.detach().clone()])
        return copy

    def call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        if name in _KEEPING_VALUES:
            # A pair must keep one shape.
            for pair in self._pairs:
                pair[:] = (x.view_as(x) if x is args[0] else x for x in pair)
            return function(*args, **kwargs)
        targets = list(filter(_is_traced_float, tree_leaves(_written(name, args, kwargs))))
        if torch.is_grad_enabled():
            result = function(*args, **kwargs)
        else:
            before = [x.clone() for x in targets]
            result = function(*args, **kwargs)
            for x, old in zip(targets, before, strict=True):
                x.copy_(_with_values(old, x.detach()))
            # An operand that comes back, as from `contiguous`, still has its gradient.
            given = set(map(id, tree_leaves((args, kwargs))))
            if any(map(_is_traced_float, tree_leaves(result))):
                result = tree_map_only(
                    torch.Tensor, lambda x: x if id(x) in given else self.detach(x), result
                )
        for x in targets:
            self._repeat_write(x)
        return result

    def _repeat_write(self, written: torch.Tensor, done: object = None) -> None:
        for pair in self._pairs:
            for source, other in (pair, pair[::-1]):
                if pair is not done and torch._C._is_alias_of(source, written):
                    with torch.no_grad():
                        other.copy_(_with_values(other, source.detach()))
                    self._repeat_write(other, pair)


def _is_traced_float(x: Any) -> bool:
    is_real = type(x) in (torch.Tensor, torch.nn.Parameter)
    return isinstance(x, torch.Tensor) and not is_real and x.is_floating_point()


def _written(name: str, args: Any, kwargs: Any) -> Any:
    """The operands that a call changes."""
    name = name.partition(".")[0]
    if name in ("batch_norm", "instance_norm"):
        if len(args) > 5:
            return args[3:5] if args[5] else ()
        statistics = args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
        return statistics if kwargs.get("training") or kwargs.get("use_input_stats") else ()
    if name in _ASSIGNING or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__"):
        return args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return kwargs.get("out")

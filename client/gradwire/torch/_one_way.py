"""Layers that look at the data only to choose between ways that give the same result."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@torch.library.custom_op("gradwire::segment_matmul", mutates_args=())
def _segment_matmul(x: torch.Tensor, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Stands for the server's op in an exported graph."""
    raise NotImplementedError("only a server computes this")


_segment_matmul.register_fake(lambda x, ids, weight: x.new_empty(x.size(0), weight.size(2)))


def _hetero_linear(self: Any, x: torch.Tensor, type_vec: torch.Tensor) -> torch.Tensor:
    out = _segment_matmul(x, type_vec, self.weight)
    return out if self.bias is None else out + self.bias[type_vec]


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """A causal mask that is not known as one is applied like any other."""
    return is_causal is True


@contextmanager
def layers_in_one_way() -> Iterator[None]:
    changes: list[tuple[Any, str, Any]] = [
        (torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal)
    ]
    if pyg := sys.modules.get("torch_geometric"):
        changes += [
            (pyg.backend, "use_segment_matmul", False),
            (pyg.nn.HeteroLinear, "forward", _hetero_linear),
        ]
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

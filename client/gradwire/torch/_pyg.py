"""PyG's layers that look at the data only to choose between ways that give the same result."""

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


@contextmanager
def pyg_in_one_way() -> Iterator[None]:
    with ExitStack() as stack:
        if pyg := sys.modules.get("torch_geometric"):
            for owner, name, value in (
                (pyg.backend, "use_segment_matmul", False),
                (pyg.nn.HeteroLinear, "forward", _hetero_linear),
            ):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield

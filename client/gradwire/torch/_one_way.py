"""Layers and functions that an export cannot follow, written in a way that it can."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch


class NeedsGradientMode(BaseException):
    """The model's results depend on whether gradients are on, and for which tensors."""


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


def _encoder(
    self: Any, forward: Callable[..., Any], knows_mode: bool, src: torch.Tensor, mask: Any = None,
    src_key_padding_mask: Any = None, is_causal: bool | None = None,
) -> Any:  # fmt: skip
    """In inference, PyTorch skips padding that is all at the ends, and leaves zeros there."""
    padding, first = src_key_padding_mask, self.layers[0]
    skips = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    if not skips or first.training or src.dim() != 3 or padding is None or mask is not None:
        return forward(self, src, mask, padding, is_causal)
    if not knows_mode:
        raise NeedsGradientMode
    if torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())):
        return forward(self, src, mask, padding, is_causal)
    hidden = padding != 0
    ends = torch.arange(src.size(1), device=src.device) >= (~hidden).sum(1, keepdim=True)
    at_ends = (hidden == ends).all() | (not getattr(self, "mask_check", True))
    skipped = ends & at_ends
    if padding.dtype == torch.bool:
        padding = torch.where(at_ends, ends, padding)
    else:
        padding = padding.masked_fill(at_ends, 0).masked_fill(skipped, -torch.inf)
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    src = src.masked_fill(skipped[..., None], 0)
    return src if self.norm is None else self.norm(src)


def _instance_norm(self: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyG leaves gradients on the running statistics, which would chain each call to the last."""
    out = forward(self, *args, **kwargs)
    if self.training and self.track_running_stats:
        self.running_mean, self.running_var = self.running_mean.detach(), self.running_var.detach()
    return out


def _assert_sorted_index(self: Any, index: torch.Tensor | None) -> None:
    if index is not None:
        is_sorted = (index[:-1] <= index[1:]).all()
        torch._assert_async(is_sorted, "this aggregation needs a sorted index")


@contextmanager
def layers_in_one_way(knows_mode: bool) -> Iterator[None]:
    """With `knows_mode`, gradients are on just where they are in the user's call."""
    encoder = torch.nn.TransformerEncoder
    changes: list[tuple[Any, str, Any]] = [
        (torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
        (encoder, "forward", partialmethod(_encoder, encoder.forward, knows_mode)),
    ]
    if pyg := sys.modules.get("torch_geometric"):
        norm = pyg.nn.InstanceNorm
        changes += [
            (pyg.backend, "use_segment_matmul", False),
            (pyg.nn.HeteroLinear, "forward", _hetero_linear),
            (pyg.nn.Aggregation, "assert_sorted_index", _assert_sorted_index),
            (norm, "forward", partialmethod(_instance_norm, norm.forward)),
        ]
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

"""Keeps what an export would lose: where gradients stop, values that Python reads, and lines."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwire.torch._data_sizes import make_int_symbolic

LINE = "gradwire_line"
_LIBRARIES = ("torch", "torch_geometric", "gradwire", "contextlib")
# These hand a tensor's values to Python, and those copy them into a new tensor.
_READING = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__")
_COPYING = ("tensor", "as_tensor", "asarray", "new_tensor")


@torch.library.custom_op("gradwire::grad", mutates_args=())
def _grad(of: torch.Tensor, wrt: list[torch.Tensor], grad_out: torch.Tensor) -> list[torch.Tensor]:
    """Stands for `torch.autograd.grad` in an exported graph."""
    raise NotImplementedError("only a server computes this")


_grad.register_fake(lambda of, wrt, grad_out: [each.new_empty(each.shape) for each in wrt])


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost that is not a library's. In a model that is all PyG's, the innermost of PyG."""
    fallback = None
    for frame, number in frames:
        if frame.f_globals.get("__name__") == "gradwire.torch._capture":
            break
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        line = f"{frame.f_code.co_filename}:{number}"
        if package not in _LIBRARIES:
            return line
        if frame.f_code.co_name == "forward":
            fallback = fallback or line
    return fallback or "its call"


def _here() -> str:
    return users_line(traceback.walk_stack(sys._getframe()))


class Refusal(BaseException):
    """Becomes a `TraceError`. That is a `TypeError`, which a tensor's operators would swallow."""


class Watcher(TorchFunctionMode):
    """Sees each PyTorch call that the model makes."""

    def __init__(self) -> None:
        super().__init__()
        # The tensors that are neither arguments nor weights of the model.
        self.outside: set[torch.Tensor] = set()
        # Those of them whose present values become part of the graph.
        self.valued: set[torch.Tensor] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        real = [
            x for x in tree_leaves((args, kwargs)) if type(x) in (torch.Tensor, torch.nn.Parameter)
        ]
        self.outside.update(real)
        if real and name in _READING:
            self.valued.update(real)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        # A single integer may serve as a size or a place.
        self.valued.update(x for x in real if name in _COPYING or _is_an_integer(x))
        if name == "__int__":
            make_int_symbolic(sys._getframe(1))
        if name == "_pack_padded_sequence":
            raise Refusal(
                f"pack_padded_sequence cannot be translated, at {_here()}: run the layer on the "
                "padded batch and index its output by length, which is the same for one direction"
            )
        _check_autograd(function, name, args, kwargs)
        with torch.fx.traceback.annotate({LINE: _here()}):
            if function is torch.autograd.grad:
                return _gradients(*args, **kwargs)
            if function == torch.Tensor.data.__get__:
                return args[0].detach()
            if function == torch.Tensor.data.__set__:
                raise Refusal(f"assigning to .data cannot be exported, at {_here()}: use copy_")
            if not torch.is_grad_enabled() and name != "__get__":
                args, kwargs = _detached(name, args, kwargs)
            return function(*args, **kwargs)


def _is_an_integer(x: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return x.numel() == 1 and not x.is_floating_point()


def _check_autograd(function: Any, name: str, args: Any, kwargs: Any) -> None:
    """Refuses what changes gradients, but leaves no trace in a graph."""
    if name in ("register_hook", "backward"):
        raise Refusal(f"{name} cannot run on a server, at {_here()}")
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        raise Refusal(
            "a backward hook or the backward of a torch.autograd.Function cannot run on a server, "
            f"at {_here()}: write it with ordinary operators and detach()"
        )
    sets = name == "requires_grad_" or function == torch.Tensor.requires_grad.__set__
    wanted = [*args[1:], *kwargs.values(), True][0]
    if name == "detach_" or (sets and not wanted and args[0].requires_grad):
        raise Refusal(f"a gradient cannot be turned off in place, at {_here()}: use detach()")


def _detached(name: str, args: Any, kwargs: Any) -> Any:
    """An exported graph has no trace of `no_grad`, but it has of `detach`."""
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    target = args[0] if in_place and args else None
    if getattr(target, "requires_grad", False):
        raise Refusal(f"{name} under no_grad changes a tensor with a gradient, at {_here()}")
    return tree_map_only(
        torch.Tensor,
        lambda x: x.detach() if x.is_floating_point() and x is not target else x,
        (args, kwargs),
    )


def _gradients(
    outputs: Any, inputs: Any, grad_outputs: Any = None, create_graph: bool = False, **options: Any
) -> tuple[torch.Tensor, ...]:
    if options.get("is_grads_batched"):
        raise Refusal(f"is_grads_batched cannot be translated, at {_here()}")
    seeds = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    terms = [
        _grad(of, list(inputs), torch.ones_like(of) if seed is None else seed)
        for of, seed in zip(outputs, seeds or [None] * len(outputs), strict=True)
    ]
    totals = [sum(each[1:], each[0]) for each in zip(*terms, strict=True)]
    return tuple(each if create_graph else each.detach() for each in totals)

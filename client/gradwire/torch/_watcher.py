"""Keeps what an export would lose: where gradients stop, values that Python reads, and lines."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gradwire.torch._data_sizes import make_int_symbolic
from gradwire.torch._detaching import Detacher

LINE = "gradwire_line"
_LIBRARIES = ("torch", "torch_geometric", "gradwire", "contextlib")
# These hand a tensor's values to Python, and those copy them into a new tensor.
_READING = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__")
_COPYING = ("tensor", "as_tensor", "asarray", "new_tensor")
_DROPOUTS = ("dropout", "alpha_dropout", "feature_alpha_dropout")
_MAKING_SPARSE = ("to_sparse", "sparse_coo_", "sparse_csr_", "sparse_csc_")
_COALESCE = "torch_geometric.utils._coalesce"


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
        self._detacher = Detacher()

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
        if name == "__bool__" and sys._getframe(1).f_globals.get("__name__") == _COALESCE:
            # It asks only so as to save work where no edge is repeated.
            return False
        if name in _DROPOUTS and args and _drops_nothing(**kwargs):
            # PyTorch gives the tensor itself, which a later write reaches. Export gives a copy.
            return args[0]
        if name.startswith(_MAKING_SPARSE):
            raise Refusal(
                f"sparse tensors cannot be translated, at {_here()}: work on an edge_index, or run "
                "that part locally"
            )
        if name == "_pack_padded_sequence":
            raise Refusal(
                f"pack_padded_sequence cannot be translated, at {_here()}: run the layer on the "
                "padded batch and index its output by length, which is the same for one direction"
            )
        _check_autograd(function, name, args, kwargs)
        with torch.fx.traceback.annotate({LINE: _here()}):
            if function is torch.autograd.grad:
                return _gradients(*args, **kwargs)
            if name == "_is_all_true":
                # Distributions check their arguments with this, and the server can do that.
                torch._assert_async(args[0].all(), "a distribution's arguments must be in range")
                return True
            if name == "fill_diagonal_":
                function = _fill_diagonal
            if name == "detach" or function == torch.Tensor.data.__get__:
                return self._detacher.detach(*args, *kwargs.values())
            if function == torch.Tensor.data.__set__:
                raise Refusal(f"assigning to .data cannot be exported, at {_here()}: use copy_")
            return self._detacher.call(function, name, args, kwargs)


def _drops_nothing(p: Any = None, training: Any = None, **others: Any) -> bool:
    return isinstance(p, int | float) and (p == 0 or (training is False and 0 < p <= 1))


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> torch.Tensor:
    """PyTorch's own counts places in memory, which a program does not have."""
    if wrap or x.ndim != 2:
        raise Refusal(f"fill_diagonal_ is translated only for a matrix without wrap, at {_here()}")
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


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

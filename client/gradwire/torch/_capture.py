"""Runs `torch.export`, and keeps what it would lose: where gradients stop, and the user's lines."""

import builtins
import io
import logging
import operator
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwire._errors import TraceError
from gradwire.torch._arguments import Nest, flatten, unflatten

_LINE = "gradwire_line"
_LIBRARIES = ("torch", "torch_geometric", "gradwire", "contextlib")
# An export changes global state.
_EXPORTING = threading.RLock()

_ADVICE = {
    "to_dense_batch": "pass batch_size and max_num_nodes",
    "_BatchNorm": "give batch norm a momentum",
}


@torch.library.custom_op("gradwire::grad", mutates_args=())
def _grad(of: torch.Tensor, wrt: list[torch.Tensor], grad_out: torch.Tensor) -> list[torch.Tensor]:
    """Stands for `torch.autograd.grad` in an exported graph."""
    raise NotImplementedError("only a server computes this")


_grad.register_fake(lambda of, wrt, grad_out: [each.new_empty(each.shape) for each in wrt])


class Captured(NamedTuple):
    # Each node's `stack_trace` is the user's file and line.
    exported: Any
    results: Nest
    # The tensors with gradients that the model read from outside itself, by their memory.
    outside: dict[Any, torch.Tensor]
    root: torch.nn.Module

    def tensor_of(self, spec: Any) -> torch.Tensor:
        """The user's own tensor, for an input of the graph that is no argument."""
        if spec.kind is not InputKind.CONSTANT_TENSOR:
            return operator.attrgetter(spec.target)(self.root)
        constant = self.exported.constants[spec.target]
        return self.outside.get(_memory_of(constant), constant)


def _memory_of(x: torch.Tensor) -> Any:
    return x.data_ptr(), x.shape, x.stride()


class _Root(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, run: Callable[..., Any], nest: Nest, watcher: "_Watcher"
    ) -> None:
        super().__init__()
        self.model = model
        # Export restores attributes afterwards, so what is learnt goes into a closure.
        results: list[Nest] = []

        def flat(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            args, kwargs = unflatten(nest, iter(leaves))
            with watcher:
                returned = run(model, *args, **kwargs)
            outputs: list[torch.Tensor] = []
            results.append(flatten(returned, outputs, sizes=False))
            return outputs

        self.flat = flat
        self.results: Callable[[], Nest] = lambda: results[-1]

    def forward(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.flat(leaves)


def capture(
    model: torch.nn.Module,
    run: Callable[..., Any],
    nest: Nest,
    leaves: Sequence[torch.Tensor],
    whole: Collection[str],
) -> Captured:
    """The graph of `run(model, *args, **kwargs)`, in core ATen and the operators of `whole`."""
    watcher = _Watcher()
    root = _Root(model, run, nest, watcher)
    with _EXPORTING, _plain_pytorch():
        examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in leaves]
        open_sizes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in leaves]
        table = torch.export.default_decompositions()
        for kept in [each for each in table if str(each) in whole]:
            del table[kept]
        while True:
            try:
                with _symbolic_int(), torch.fx.traceback.preserve_node_meta():
                    exported = torch.export.export(
                        root, (examples,), dynamic_shapes=(open_sizes,), strict=False
                    )
                # A block under `no_grad` is a graph of its own.
                for node in (
                    n for part in exported.graph_module.modules() for n in part.graph.nodes
                ):
                    node.meta["stack_trace"] = node.meta.get("custom", {}).get(_LINE, "the model")
                exported = exported.run_decompositions(table)
                outside = {_memory_of(each): each for each in watcher.outside}
                return Captured(exported, root.results(), outside, root)
            except _StartAgain:
                continue
            except _Refusal as refusal:
                raise TraceError(str(refusal)) from None
            except TraceError:
                raise
            except Exception as error:
                raise _explained(error) from error


@contextmanager
def _plain_pytorch() -> Iterator[None]:
    """The graph must not depend on the caller's modes. Export's own chatter helps no user."""
    with ExitStack() as stack:
        for mode in (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
        ):
            stack.enter_context(mode)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if backend := sys.modules.get("torch_geometric.backend"):
            # Left open, RGCNConv looks at the data to choose between two equal ways.
            stack.callback(setattr, backend, "use_segment_matmul", backend.use_segment_matmul)
            vars(backend)["use_segment_matmul"] = False
        yield


def _explained(error: Exception) -> TraceError:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
    if "DataDependent" in type(error).__name__:
        places = [frame.f_code.co_qualname.partition(".")[0] for frame, _ in frames]
        general = "use torch.where in place of a branch, or pass the number as an argument"
        advice = next((_ADVICE[place] for place in places if place in _ADVICE), general)
        reason = f"Python needs a value that only the data decides; {advice}"
    return TraceError(f"the model cannot be exported, at {_users_line(frames)}: {reason}")


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost that is not a library's. In a model that is all PyG's, the innermost of PyG."""
    fallback = None
    for frame, number in frames:
        if frame.f_code is _Root.forward.__code__:
            break
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        line = f"{frame.f_code.co_filename}:{number}"
        if package not in _LIBRARIES:
            return line
        if frame.f_code.co_name == "forward":
            fallback = fallback or line
    return fallback or "its call"


def _here() -> str:
    return _users_line(traceback.walk_stack(sys._getframe()))


class _Refusal(BaseException):
    """Becomes a `TraceError`. That is a `TypeError`, which a tensor's operators would swallow."""


class _Watcher(TorchFunctionMode):
    """Sees each PyTorch call that the model makes."""

    def __init__(self) -> None:
        super().__init__()
        self.outside: set[torch.Tensor] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__int__":
            _make_int_symbolic(sys._getframe(1))
        if name in ("register_hook", "backward"):
            raise _Refusal(f"{name} cannot run on a server, at {_here()}")
        if not torch._C._is_fwd_grad_enabled():
            raise _Refusal(
                f"the backward of a torch.autograd.Function cannot run on a server, at {_here()}: "
                "write it with ordinary operators and detach()"
            )
        for x in tree_leaves((args, kwargs)):
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.requires_grad:
                self.outside.add(x)
        with torch.fx.traceback.annotate({_LINE: _here()}):
            if function is torch.autograd.grad:
                return _gradients(*args, **kwargs)
            if function == torch.Tensor.data.__get__:
                return args[0].detach()
            if function == torch.Tensor.data.__set__:
                raise _Refusal(f"assigning to .data cannot be exported, at {_here()}: use copy_")
            if not torch.is_grad_enabled() and name != "__get__":
                args, kwargs = _detached(name, args, kwargs)
            return function(*args, **kwargs)


def _detached(name: str, args: Any, kwargs: Any) -> Any:
    """An exported graph has no trace of `no_grad`, but it has of `detach`."""
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    target = args[0] if in_place and args else None
    if getattr(target, "requires_grad", False):
        raise _Refusal(f"{name} under no_grad changes a tensor with a gradient, at {_here()}")
    return tree_map_only(
        torch.Tensor,
        lambda x: x.detach() if x.is_floating_point() and x is not target else x,
        (args, kwargs),
    )


def _gradients(
    outputs: Any, inputs: Any, grad_outputs: Any = None, create_graph: bool = False, **options: Any
) -> tuple[torch.Tensor, ...]:
    if options.get("is_grads_batched"):
        raise _Refusal(f"is_grads_batched cannot be translated, at {_here()}")
    seeds = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    terms = [
        _grad(of, list(inputs), torch.ones_like(of) if seed is None else seed)
        for of, seed in zip(outputs, seeds or [None] * len(outputs), strict=True)
    ]
    totals = [sum(each[1:], each[0]) for each in zip(*terms, strict=True)]
    return tuple(each if create_graph else each.detach() for each in totals)


# PyG counts the graphs of a batch as `int(batch.max()) + 1`, and Python's `int` cannot give a
# symbol. So during an export, the modules that do this get an `int` that can.
_MODULES_WITH_INT: dict[int, dict[str, Any]] = {}


class _StartAgain(BaseException):
    """Not an `Exception`, so that the model cannot catch it."""


class _IntType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return args[0].long().item()
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __getattr__(cls, name: str) -> Any:
        return getattr(int, name)


class _Int(metaclass=_IntType):
    """Takes the place of `int`."""


def _make_int_symbolic(frame: FrameType) -> None:
    names = frame.f_globals
    if "int" in frame.f_code.co_names and names.get("int", int) is builtins.int:
        _MODULES_WITH_INT[id(names)] = names
        raise _StartAgain


@contextmanager
def _symbolic_int() -> Iterator[None]:
    modules = list(_MODULES_WITH_INT.values())
    for names in modules:
        names["int"] = _Int
    try:
        yield
    finally:
        for names in modules:
            del names["int"]

"""Runs `torch.export` on a model, with its sizes left open."""

import io
import logging
import random
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, NamedTuple

import numpy as np
import torch

from gradwire._errors import TraceError
from gradwire.torch._arguments import Nest, flatten, unflatten
from gradwire.torch._attributes import Attributes
from gradwire.torch._data_sizes import StartAgain, needs_pygs_count, sizes_from_data
from gradwire.torch._one_way import layers_in_one_way
from gradwire.torch._surroundings import state_of
from gradwire.torch._watcher import LINE, Refusal, Watcher, users_line

# An export changes global state.
_EXPORTING = threading.RLock()

_NEGATIVES = "sample negative edges before the call, and pass them, as recon_loss's neg_edge_index"
_ADVICE = {
    "to_dense_batch": "pass batch_size and max_num_nodes",
    "to_dense_adj": "pass batch_size and max_num_nodes",
    "gaussian_nll_loss": "write gaussian_nll_loss out, as it checks the variance in Python",
    "Aggregation": "use another aggregation, as those that sort or recur cannot be translated",
    "negative_sampling": _NEGATIVES,
    "batched_negative_sampling": _NEGATIVES,
    "structured_negative_sampling": _NEGATIVES,
    "_BatchNorm": "give batch norm a momentum",
}


class Captured(NamedTuple):
    # Each node's `stack_trace` is the user's file and line.
    exported: Any
    results: Nest
    watcher: Watcher
    root: torch.nn.Module

    def tensor_of(self, target: str) -> torch.Tensor:
        """The user's own tensor, for an input of the graph that is no argument."""
        if target not in self.exported.constants:
            return getattr(self.root, target)
        constant, seen = self.exported.constants[target], self.watcher.outside
        if constant in seen:
            return constant
        alike = [x for x in seen if _memory_of(x) == _memory_of(constant)]
        return max(alike, key=lambda x: x.requires_grad, default=constant)


def _memory_of(x: torch.Tensor) -> Any:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


class _Root(torch.nn.Module):
    """It has each weight once, as export fails on a buffer that changes under two names."""

    def __init__(
        self, model: torch.nn.Module, run: Callable[..., Any], nest: Nest, watcher: Watcher,
        attributes: Attributes,
    ) -> None:  # fmt: skip
        super().__init__()
        names: dict[int, str] = {}
        for x in model.parameters():
            self.register_parameter(names.setdefault(id(x), f"weight_{len(names)}"), x)
        for buffer in model.buffers():
            self.register_buffer(names.setdefault(id(buffer), f"weight_{len(names)}"), buffer)
        # Export restores attributes afterwards, so what is learnt goes into a closure.
        results: list[Nest] = []

        def flat(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            args, kwargs = unflatten(nest, iter(leaves))
            stand_ins = {key: getattr(self, name) for key, name in names.items()}
            draws = state_of(random), state_of(np.random)
            with attributes.watched(stand_ins) as assigned, watcher:
                returned = run(model, *args, **kwargs)
            if draws != (state_of(random), state_of(np.random)):
                raise TraceError(
                    "the model draws from Python's or NumPy's random generator, which a server "
                    "cannot do: use torch.rand, or draw outside the model and pass the result"
                )
            for (_, name), value in assigned.items():
                try:
                    flatten(value, [], sizes=False)
                except TraceError as error:
                    raise TraceError(f"the model sets its attribute {name}, but {error}") from None
            outputs: list[torch.Tensor] = []
            results.append(flatten((returned, assigned), outputs, sizes=False))
            # Export fails on a result that is a view, if the data decides its size.
            return [x.clone() for x in outputs]

        self.flat = flat
        self.results: Callable[[], Nest] = lambda: results[-1]

    def forward(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.flat(leaves)


def capture(
    model: torch.nn.Module,
    run: Callable[..., Any],
    nest: Nest,
    leaves: Sequence[torch.Tensor],
    attributes: Attributes,
    whole: Collection[str],
    knows_mode: bool,
) -> Captured:
    """The graph of `run(model, *args, **kwargs)`, in core ATen and the operators of `whole`."""
    watcher = Watcher()
    root = _Root(model, run, nest, watcher, attributes)
    with _EXPORTING, _plain_pytorch(), layers_in_one_way(knows_mode):
        open_sizes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in leaves]
        table = torch.export.default_decompositions()
        for kept in [each for each in table if str(each) in whole]:
            del table[kept]
        sizes: Any = (open_sizes,)
        while True:
            examples = [x.new_empty(x.shape, requires_grad=x.requires_grad) for x in leaves]
            try:
                with sizes_from_data():
                    exported = _with_lines(root, examples, sizes).run_decompositions(table)
                return Captured(exported, root.results(), watcher, root)
            except StartAgain:
                continue
            except Refusal as refusal:
                raise TraceError(str(refusal)) from None
            except TraceError:
                raise
            except Exception as error:
                if sizes is None or _needs_data(error):
                    raise _explained(error) from error
                # Code such as `np.sqrt(x.size(0))` takes no symbols, so each size gets an export.
                sizes = None
            finally:
                attributes.restore()


def _with_lines(root: _Root, examples: list[torch.Tensor], sizes: Any) -> Any:
    with torch.fx.traceback.preserve_node_meta():
        exported = torch.export.export(root, (examples,), dynamic_shapes=sizes, strict=False)
    # A block under `no_grad` is a graph of its own.
    for node in (each for part in exported.graph_module.modules() for each in part.graph.nodes):
        node.meta["stack_trace"] = node.meta.get("custom", {}).get(LINE, "the model")
    return exported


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
        yield


def _needs_data(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__


def _explained(error: Exception) -> TraceError:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    # PyG's aggregations look at the data when they handle an error, and so fail a second time.
    if _needs_data(error) and isinstance(first := error.__context__, RuntimeError):
        error, frames = first, list(traceback.walk_tb(first.__traceback__))[::-1] + frames
    reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error) else ''}"
    if "is mutated in the forward" in reason:
        reason = "it changes a tensor of its own in place: register that as a buffer"
    if _needs_data(error):
        places = [frame.f_code.co_qualname.partition(".")[0] for frame, _ in frames]
        general = "use torch.where in place of a branch, or pass the number as an argument"
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        asker = next((m for m in modules if m.partition(".")[0] not in ("torch", "gradwire")), "")
        if asker.startswith("torch_geometric."):
            general = f"{asker} asks for it, so run that part locally"
        if needs_pygs_count(error):
            general = "pass size=batch.num_graphs to a pooling, or num_nodes where PyG takes it"
        advice = next((_ADVICE[place] for place in places if place in _ADVICE), general)
        reason = f"Python needs a value that only the data decides; {advice}"
    # In the second pass of an export the model does not run, and only the message has its line.
    noted = re.search(r"^Original traceback:\n(.+)", str(error), re.MULTILINE)
    line = noted[1] if noted else users_line(frames)
    return TraceError(f"the model cannot be exported, at {line}: {reason}")

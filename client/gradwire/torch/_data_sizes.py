"""Lets an export go on with sizes that the data decides, such as the graphs in a batch."""

import builtins
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_PYTORCHS_GUARD = SymNode.guard_bool

# PyG counts the graphs of a batch as `int(batch.max()) + 1`, and Python's `int` cannot give a
# symbol. So during an export, the modules that do this get an `int` that can.
_MODULES_WITH_INT: dict[int, dict[str, Any]] = {}
# The symbols that PyG has got so in the latest export.
_COUNTED_BY_PYG: set[Any] = set()
# These compare their input's size with their target's, and warn or fail if the two differ.
_LOSSES = (
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)  # fmt: skip
# These ask whether the square of the number of nodes overflows.
_SORTING_EDGES = ("torch_geometric.utils._coalesce", "torch_geometric.utils._sort_edge_index")


class StartAgain(BaseException):
    """Not an `Exception`, so that the model cannot catch it."""


class _IntType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            number = args[0].long().item()
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if isinstance(number, torch.SymInt) and asker.startswith("torch_geometric"):
                _COUNTED_BY_PYG.update(number.node.expr.free_symbols)
            return number
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | torch.SymInt)

    def __getattr__(cls, name: str) -> Any:
        return getattr(int, name)


class _Int(metaclass=_IntType):
    """Takes the place of `int`."""


def make_int_symbolic(frame: FrameType) -> None:
    names = frame.f_globals
    if "int" in frame.f_code.co_names and names.get("int", int) is builtins.int:
        _MODULES_WITH_INT[id(names)] = names
        raise StartAgain


def needs_pygs_count(error: Exception) -> bool:
    return not _COUNTED_BY_PYG.isdisjoint(getattr(getattr(error, "cond", 0), "free_symbols", ()))


def _guard_bool(node: Any, file: str, line: int) -> bool:
    """Where code asks whether such a size is 0 or 1, it is taken to be larger.

    Where a loss asks whether it is the target's, it is taken to be.
    """
    try:
        return bool(_PYTORCHS_GUARD(node, file, line))
    except GuardOnDataDependentSymNode:
        frames = traceback.walk_stack(sys._getframe(1))
        places = ((f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in frames)
        asker, function = next(
            (m, name) for m, name in places if m != "torch" and not m.startswith("torch.fx.")
        )
        is_a_loss = asker == "torch.nn.functional" and function in _LOSSES
        if is_a_loss and isinstance(node.expr, sympy.Eq | sympy.Ne):
            answer: bool | None = isinstance(node.expr, sympy.Eq)
        elif asker in _SORTING_EDGES and isinstance(node.expr, sympy.StrictGreaterThan):
            answer = False
        else:
            answer = _for_sizes_above_1(node)
        if answer is None:
            raise
    # PyTorch's operators ask only so as to choose strides. For other code, the server checks.
    if not asker.startswith(("torch._", "torch.utils._", "gradwire.")):
        torch._check(torch.SymBool(node if answer else node.sym_not()))
    return answer


def _for_sizes_above_1(node: Any) -> bool | None:
    """The condition's value, if 0 and 1 are all that it sets apart."""
    known, symbols = node.shape_env, node.expr.free_symbols
    if not all(each.is_integer and known.var_to_range[each].upper > 1 for each in symbols):
        return None

    def answers(*sizes: int) -> set[Any]:
        choices = itertools.product(map(sympy.Integer, sizes), repeat=len(symbols))
        return {node.expr.xreplace(dict(zip(symbols, each, strict=True))) for each in choices}

    usual = answers(2, 3, 1 << 40)
    return bool(usual.pop()) if len(usual) == 1 and answers(-1, 0, 1) != usual else None


@contextmanager
def sizes_from_data() -> Iterator[None]:
    modules = list(_MODULES_WITH_INT.values())
    _COUNTED_BY_PYG.clear()
    SymNode.guard_bool = _guard_bool
    for names in modules:
        names["int"] = _Int
    try:
        yield
    finally:
        SymNode.guard_bool = _PYTORCHS_GUARD
        for names in modules:
            del names["int"]

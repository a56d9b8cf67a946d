"""The program that is being written down while a function is traced."""

import inspect
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from gradwire._arrays import Array, as_array
from gradwire._errors import TraceError
from gradwire._op_table import OPS
from gradwire._tensors import Tensor

_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_NO_ARRAYS = {"NoneType", "True", "False", "bool", "int", "float"}


def _callers_line() -> str | None:
    """The innermost line that is not this package's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Recording:
    def __init__(self, inputs: Iterable[str]) -> None:
        self.inputs = list(inputs)
        self.steps: list[dict[str, Any]] = []
        # Arrays and handles that the function closed over. They are inputs that each call adds.
        self.captured: dict[str, Any] = {}
        # Steps that are computed from numbers, variables and sizes alone.
        self.numbers: set[str] = set()
        # For an input or a `$variable`, the kinds of value that would have taken another branch.
        self.untraced: dict[str, set[str]] = {}
        # Variables that were turned into text.
        self.spelled: set[str] = set()
        # By its base: each tensor that `+=` or the like would have changed in NumPy, and that line.
        self.overwritten: dict[str, tuple[str, str | None]] = {}
        self._bases: dict[str, str] = {}
        self._counts = Counter[str]()
        self._places: dict[str, int] = {}
        # What each captured array held when it was first read.
        self._snapshots: dict[str, Array] = {}

    def add_step(
        self, op: str, inputs: dict[str, Any], params: dict[str, Any], kind: str = ""
    ) -> str:
        # The server keeps names that start with grad_ for the gradients of a call.
        name = self._new_name(kind or ("gradient" if op == "grad" else op))
        self._places[name] = len(self.steps)
        self.steps.append(
            {"name": name, "op": op, "inputs": inputs, "params": params, "at": _callers_line()}
        )
        if op in ("reshape", "transpose") and self.is_tensor(viewed := inputs.get("x", 0)):
            self._bases[name] = self._base_of(viewed)
        elementwise = op in OPS and OPS[op].elementwise
        if op == "size" or (elementwise and not any(map(self.is_tensor, inputs.values()))):
            self.numbers.add(name)
        return name

    def note_test(self, source: str, kinds: set[str]) -> None:
        if source in self.inputs:
            # It is a tensor whatever its type, and a function may serve NumPy's arrays too.
            kinds = kinds & _NO_ARRAYS
        elif not source.startswith("$"):
            kinds = kinds & _NO_ARRAYS - {"NoneType"} if source in self.numbers else set()
        if kinds:
            self.untraced.setdefault(source, set()).update(kinds)

    def overwrite(self, source: str) -> None:
        if self.is_tensor(source):
            self.overwritten[self._base_of(source)] = source, _callers_line()

    def unchanged(self, source: str | float) -> str | float:
        """NumPy's `+=` leaves only a scalar as it was, and only a call knows whether it is one."""
        if not isinstance(source, str) or (base := self._base_of(source)) not in self.overwritten:
            return source
        changed, line = self.overwritten[base]
        fault = f"changes {changed} in place, but it is then read under another name"
        advice = "write a = a + b, or for a member of a dict, w[key] = a + b"
        # A view is an array, and so is a weight in a group, even with no axes.
        if not base == changed == source or (source in self.inputs and "." in source):
            raise TraceError(f"{line} {fault}: {advice}")
        name = self.add_step("broadcast_to", {"x": source}, {"shape": []}, "changed_in_place")
        self.steps[-1]["at"] = f"{line}, which {fault}, so it must be a scalar: {advice}"
        return name

    def _base_of(self, source: str) -> str:
        """The tensor that it would be a view of in NumPy."""
        return self._bases.get(source, source)

    def place_of(self, source: str) -> int:
        """The number of the step that makes it, or -1 for an input."""
        return self._places.get(source.partition(".")[0], -1)

    def is_tensor(self, source: str | float) -> bool:
        """Whether it has a dtype of its own, which a number or a variable has not."""
        if not isinstance(source, str) or source.startswith("$"):
            return False
        return source not in self.numbers and source not in ("NaN", "Infinity", "-Infinity")

    def constant(self, field: str, value: Any) -> str | float:
        """As a step's input: a number, or the name of a captured tensor."""
        # A PyTorch scalar that is being trained must not be frozen into the program.
        if not isinstance(value, Tensor) and not getattr(value, "requires_grad", False):
            array = as_array(field, value)
            if not array.ndim and array.dtype.kind not in "SUM":
                number: float = array.item()
                return number if math.isfinite(number) else json.dumps(number)
        if (known := self.captured_as(value)) and not self._freeze_if_changed(known):
            return known
        name = self._new_name("captured")
        self.inputs.append(name)
        self.captured[name] = value
        if not isinstance(value, Tensor):
            self._snapshots[name] = as_array(field, value).copy()
        return name

    def freeze_changed(self) -> None:
        for name in list(self._snapshots):
            self._freeze_if_changed(name)

    def _freeze_if_changed(self, name: str) -> bool:
        """A function may reuse a buffer, and each step must get the values that it was given."""
        if (then := self._snapshots.get(name)) is None:
            return False
        now = as_array(name, self.captured[name])
        if (now.dtype, now.shape, now.tobytes()) == (then.dtype, then.shape, then.tobytes()):
            return False
        if getattr(self.captured[name], "requires_grad", False):
            raise TraceError(f"{name} requires a gradient, and was changed in place in the trace")
        self.captured[name] = self._snapshots.pop(name)
        return True

    def captured_as(self, value: Any) -> str | None:
        """Two handles of one name are one tensor, or a gradient would miss some of its uses."""
        for name, known in self.captured.items():
            handles = isinstance(known, Tensor) and isinstance(value, Tensor)
            if known is value or (handles and known.name == value.name):
                return name
        return None

    def _new_name(self, kind: str) -> str:
        """Each op has its own count, so that a dropout keeps its mask as other steps change."""
        while True:
            self._counts[kind] += 1
            if (name := f"{kind}_{self._counts[kind]}") not in self.inputs:
                return name


ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)

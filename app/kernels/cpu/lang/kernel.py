"""The `@kernel` decorator. A kernel's annotations are its signature, with one free dtype.

So there is one compilation for each kernel, width and dtype, whatever the ranks, flags or missing
arguments of a call, and all that float32 needs can be compiled ahead.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args

import numba
import numpy as np
from numba import types

from app.kernels.cpu.lang import cache
from app.kernels.cpu.lang.types import LANES, LINE_LANES, WIDE_LANES, PointerType, real_of, wide_of
from app.memory import Memory
from app.tensors import DType, dtype_named, name_of

# Pointers, each with the rule that gives its element type from the kernel's dtype.
Values = Annotated[Any, lambda dtype: dtype]
Reals = Annotated[Any, real_of]
Wides = Annotated[Any, wide_of]
Indices = Annotated[Any, lambda dtype: "int64"]
Bytes = Annotated[Any, lambda dtype: "uint8"]
Words = Annotated[Any, lambda dtype: "uint32"]
# Values that are only moved, so that all dtypes of one size share a compilation.
Items = Annotated[Any, lambda dtype: dtype]

OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_KERNELS: list["Kernel"] = []


class Local(NamedTuple):
    """In place of an array: this many elements of working memory for each thread."""

    size: int


def inline(function: Function) -> Function:
    """A helper of kernels."""
    helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function)
    return cast(Function, helper)


class Kernel:
    def __init__(self, function: Callable[..., None], lanes: int) -> None:
        _KERNELS.append(self)
        self.lanes = lanes
        self._function = function
        self._kinds = list(inspect.get_annotations(function).values())[:-1]
        # The places of the arguments that can tell a call's dtype.
        self._typed = [n for n, kind in enumerate(self._kinds) if kind is Values or kind is Items]
        self._dispatchers: list[Any] = []
        # The code, and for each pointer its place, its dtype, and its annotation.
        self.compiled: dict[str, tuple[Callable[..., None], list[tuple[int, DType, Any]]]] = {}

    @property
    def usual_dtypes(self) -> tuple[str, ...]:
        """What calls on float32 values and their indices use."""
        if Items in self._kinds:
            return ("uint8", "uint16", "uint32", "uint64")
        return ("float32",) if Values in self._kinds else ("int64",)

    def bind(self, dtype: str, args: Sequence[Any], memory: Memory) -> Callable[[], None]:
        """One thread's call, with its own `Local` arrays."""
        entry, pointers = self.compiled[dtype]
        bound = list(args)
        for place, element, kind in pointers:
            if (arg := args[place]) is None:
                continue
            if type(arg) is Local:
                bound[place] = memory.empty((arg.size,), element)
            elif not arg.flags.c_contiguous:
                raise TypeError(f"{self._function.__name__} got no contiguous array")
            elif kind is not Bytes and (
                arg.itemsize != element.itemsize if kind is Items else arg.dtype != element
            ):
                raise TypeError(f"{self._function.__name__} got {arg.dtype} for {element}")
        return partial(entry, *bound)

    def dtype_of(self, args: Sequence[Any]) -> str:
        for place in self._typed:
            if isinstance(arg := args[place], np.ndarray):
                is_moved = self._kinds[place] is Items
                return f"uint{8 * arg.itemsize}" if is_moved else name_of(arg.dtype)
        return "int64"

    def compile(self, dtype: str, wait: bool = True) -> None:
        """Load the code for this dtype from the cache, or compile it."""
        elements = [None if kind in _SCALARS else get_args(kind)[1](dtype) for kind in self._kinds]
        signature = tuple(
            PointerType(element, self.lanes) if element else _SCALARS[kind]
            for element, kind in zip(elements, self._kinds, strict=True)
        )
        # The dispatcher owns the code, so it must live as long as the entry point.
        dispatcher = numba.njit(**OPTIONS)(self._function)
        entry = cache.load_or_compile(dispatcher, signature, wait)
        self._dispatchers.append(dispatcher)
        pointers = [(n, dtype_named(e), self._kinds[n]) for n, e in enumerate(elements) if e]
        self.compiled[dtype] = entry, pointers


def kernel(function: Callable[..., None]) -> Kernel:
    return Kernel(function, LANES)


def kernel_on_lines(function: Callable[..., None]) -> Kernel:
    return Kernel(function, LINE_LANES)


def kernel_in_two_widths(function: Callable[..., None]) -> Callable[[int], Kernel]:
    """For a kernel that asks `lanes_of` its pointers. The result picks by the length of a row."""
    narrow, wide = Kernel(function, LANES), Kernel(function, WIDE_LANES)
    return lambda length: wide if length % WIDE_LANES == 0 or length > 3 * WIDE_LANES else narrow


def compile_ahead() -> None:
    """Prepare every kernel for float32. Workers that start together share the compiling."""
    for wait in (False, True):
        for each in _KERNELS:
            for dtype in each.usual_dtypes:
                if dtype not in each.compiled:
                    with suppress(BlockingIOError):
                        each.compile(dtype, wait)

"""Writes LLVM IR. Python's operators on a `Vec` emit instructions, so formulas read as formulas.

No instruction has a fast-math flag: LLVM may not reorder a sum, nor drop a test for NaN.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

# On every processor. LLVM splits such a vector into as many registers as it takes.
LANES = 16
POINTER = "pointer"

_Operator = Callable[["Vec", "Vec | float"], "Vec"]

_TYPES = {"float32": "float", "float64": "double", "bool": "i1", POINTER: "ptr"}
_SIGNED = {"<": "slt", "<=": "sle", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}
_UNSIGNED = {"<": "ult", "<=": "ule", ">": "ugt", ">=": "uge", "==": "eq", "!=": "ne"}
_ORDERED = {"<": "olt", "<=": "ole", ">": "ogt", ">=": "oge", "==": "oeq", "!=": "une"}


def bits_of(dtype: str) -> int:
    """In memory."""
    return 8 if dtype == "bool" else 64 if dtype == POINTER else int(dtype.lstrip("bfloatuin"))


def type_of(dtype: str, lanes: int) -> str:
    """Half floats are held as their bits. With 0 lanes it is a scalar."""
    element = _TYPES.get(dtype) or f"i{bits_of(dtype)}"
    return f"<{lanes} x {element}>" if lanes else element


class Code:
    """One function, `kernel`, whose only argument points to an array of 8-byte words."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self.words = Vec(self, "%words", POINTER, 0)

    def text(self) -> str:
        head = 'define void @kernel(ptr %words) nounwind "probe-stack"="inline-asm" {'
        body = [head, *self._allocations, *self._lines, "ret void", "}"]
        return "\n".join([*body, *self._declarations, "!0 = !{i32 1}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str, dtype: str, lanes: int) -> "Vec":
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Vec(self, name, dtype, lanes)

    def constant(self, number: float, dtype: str = "int64", lanes: int = 0) -> "Vec":
        text = _literal(number, dtype)
        return Vec(self, f"splat ({type_of(dtype, 0)} {text})" if lanes else text, dtype, lanes)

    def constants(self, numbers: Sequence[float], dtype: str) -> "Vec":
        listed = ", ".join(f"{type_of(dtype, 0)} {_literal(each, dtype)}" for each in numbers)
        return Vec(self, f"<{listed}>", dtype, len(numbers))

    def call(self, name: str, like: "Vec | None", *arguments: "Vec") -> "Vec":
        """The result has the type of `like`; with None there is none."""
        returned = "void" if like is None else like.type
        types = ", ".join(each.type for each in arguments)
        self._declarations[f"declare {returned} @{name}({types})"] = None
        call = f"call {returned} @{name}({', '.join(map(str, arguments))})"
        if like is None:
            self.do(call)
            return self.words
        return self.value(call, like.dtype, like.lanes)

    def stack(self, nbytes: int) -> "Vec":
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca [{nbytes} x i8], align 64")
        return Vec(self, name, POINTER, 0)

    def variable(self, start: "Vec") -> "Variable":
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {start.type}")
        return Variable(name, start)

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def when(self, condition: "Vec") -> Iterator[None]:
        then, after = self._labels(2)
        self.do(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeating(self, condition: Callable[[], "Vec"]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self.do(f"br label %{test}\n{test}:")
        self.do(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{test}\n{after}:")

    @contextmanager
    def loop(self, start: "Vec", stop: "Vec | int", step: int = 1) -> Iterator["Vec"]:
        counter = self.variable(start)
        with self.repeating(lambda: counter.get() < stop):
            current = counter.get()
            yield current
            counter.set(current + step)


def _literal(number: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if dtype not in ("float32", "float64"):
        half = 1 << bits_of(dtype) - 1
        return str((int(number) + half) % (2 * half) - half)
    rounded = float(np.array(number).astype(dtype))
    return f"0x{struct.pack('>d', rounded).hex()}"


class Variable:
    """What a loop carries. LLVM keeps it in a register."""

    def __init__(self, name: str, start: "Vec") -> None:
        self._name, self._like = name, start
        self.set(start)

    def get(self) -> "Vec":
        like = self._like
        return like.code.value(f"load {like.type}, ptr {self._name}", like.dtype, like.lanes)

    def set(self, value: "Vec") -> None:
        value.code.do(f"store {value}, ptr {self._name}")


def _arithmetic(on_floats: str, signed: str, unsigned: str = "") -> tuple[_Operator, _Operator]:
    def forward(self: "Vec", other: "Vec | float") -> "Vec":
        a, b = self.paired(other)
        name = on_floats if a.is_float else (unsigned if a.is_unsigned else "") or signed
        return a.emit(f"{name} {a}, {b.name}")

    def reflected(self: "Vec", other: "Vec | float") -> "Vec":
        return forward(self.like(other), self)

    return forward, reflected


class Vec:
    """A vector, or with 0 lanes a scalar. A scalar or a number that meets a vector is repeated."""

    def __init__(self, code: Code, name: str, dtype: str, lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_of(dtype, lanes)
        self.is_float = dtype in ("float32", "float64")
        self.is_unsigned = dtype == "bool" or dtype.startswith("u")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = f"{'f' if self.is_float else 'i'}{bits_of(self.dtype)}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def emit(self, instruction: str, dtype: str | None = None) -> "Vec":
        return self.code.value(instruction, dtype or self.dtype, self.lanes)

    def like(self, other: "Vec | float") -> "Vec":
        if isinstance(other, Vec):
            return other.repeated(self.lanes)
        return self.code.constant(other, self.dtype, self.lanes)

    def paired(self, other: "Vec | float") -> tuple["Vec", "Vec"]:
        second = self.like(other)
        return self.repeated(second.lanes), second

    def repeated(self, lanes: int) -> "Vec":
        if self.lanes or not lanes:
            return self
        kind = type_of(self.dtype, 1)
        one = self.code.value(f"insertelement {kind} poison, {self}, i32 0", self.dtype, 1)
        return one.shuffled([0] * lanes)

    def shuffled(self, picks: Sequence[int], other: "Vec | None" = None) -> "Vec":
        """The lanes of `other` are numbered after its own."""
        mask = self.code.constants(picks, "int32")
        instruction = f"shufflevector {self}, {other or self}, {mask}"
        return self.code.value(instruction, self.dtype, len(picks))

    def lane(self, number: int) -> "Vec":
        return self.code.value(f"extractelement {self}, i32 {number}", self.dtype, 0)

    def cast(self, instruction: str, dtype: str) -> "Vec":
        if type_of(dtype, self.lanes) == self.type:
            return Vec(self.code, self.name, dtype, self.lanes)
        return self.emit(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype)

    def view(self, dtype: str) -> "Vec":
        """The same bits."""
        return self.cast("bitcast", dtype)

    def intrinsic(self, name: str, *others: "Vec | float") -> "Vec":
        return self.code.call(f"llvm.{name}.{self.suffix}", self, self, *map(self.like, others))

    def compare(self, relation: str, other: "Vec | float") -> "Vec":
        a, b = self.paired(other)
        if a.is_float:
            return a.emit(f"fcmp {_ORDERED[relation]} {a}, {b.name}", "bool")
        words = _UNSIGNED if a.is_unsigned else _SIGNED
        return a.emit(f"icmp {words[relation]} {a}, {b.name}", "bool")

    def equals(self, other: "Vec | float") -> "Vec":
        return self.compare("==", other)

    def __lt__(self, other: "Vec | float") -> "Vec":
        return self.compare("<", other)

    def __le__(self, other: "Vec | float") -> "Vec":
        return self.compare("<=", other)

    def __gt__(self, other: "Vec | float") -> "Vec":
        return self.compare(">", other)

    def __ge__(self, other: "Vec | float") -> "Vec":
        return self.compare(">=", other)

    def __neg__(self) -> "Vec":
        return self.emit(f"fneg {self}" if self.is_float else f"sub {self.like(0)}, {self.name}")

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs") if self.is_float else select(self < 0, -self, self)

    def __invert__(self) -> "Vec":
        return self.emit(f"xor {self}, {self.like(-1).name}")

    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "")
    # These two are for counts, which are never negative.
    __floordiv__ = _arithmetic("", "udiv")[0]
    __mod__ = _arithmetic("", "urem")[0]
    __and__ = _arithmetic("", "and")[0]
    __or__ = _arithmetic("", "or")[0]
    __xor__ = _arithmetic("", "xor")[0]
    __lshift__ = _arithmetic("", "shl")[0]
    __rshift__ = _arithmetic("", "ashr", "lshr")[0]


def select(condition: Vec, a: Vec | float, b: Vec | float) -> Vec:
    """At least one of `a` and `b` is a `Vec`."""
    like = a if isinstance(a, Vec) else b
    assert isinstance(like, Vec)
    lanes = max(each.lanes for each in (condition, a, b) if isinstance(each, Vec))
    like = like.repeated(lanes)
    return like.emit(f"select {condition}, {like.like(a)}, {like.like(b)}")


def lesser(a: Vec, b: Vec | float) -> Vec:
    return select(a < b, a, b)


def greater(a: Vec, b: Vec | float) -> Vec:
    return select(a > b, a, b)


def multiply_add(a: Vec, b: Vec | float, c: Vec | float) -> Vec:
    return a.intrinsic("fmuladd", b, c)

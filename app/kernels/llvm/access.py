"""How generated code reads its arguments and its arrays, and shares out its chunks."""

from collections.abc import Iterator
from contextlib import contextmanager

from app.kernels.llvm.code import POINTER, Code, Vec, bits_of, type_of

# A launch's words start with these: the next chunk, their number, and the cancel flag's address.
HEAD_WORDS = 3
CACHE_LINE = 64


def offset(pointer: Vec, dtype: str, elements: Vec | int) -> Vec:
    count = elements if isinstance(elements, Vec) else pointer.code.constant(elements)
    return pointer.emit(f"getelementptr i{bits_of(dtype)}, {pointer}, {count}")


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def load(pointer: Vec, dtype: str, lanes: int = 0, mask: Vec | None = None) -> Vec:
    """Lanes outside the mask are not read, and hold 0."""
    code, stored = pointer.code, _stored(dtype)
    if mask is None:
        value = code.value(f"load {type_of(stored, lanes)}, {pointer}, align 1", stored, lanes)
    else:
        zeros, one = code.constant(0, stored, lanes), code.constant(1, "int32")
        value = code.call(f"llvm.masked.load.{zeros.suffix}.p0", zeros, pointer, one, mask, zeros)
    return value.compare("!=", 0) if dtype == "bool" else value


def store(pointer: Vec, value: Vec, mask: Vec | None = None) -> None:
    code, stored = pointer.code, value.cast("zext", _stored(value.dtype))
    if mask is None:
        code.do(f"store {stored}, {pointer}, align 1")
    else:
        name = f"llvm.masked.store.{stored.suffix}.p0"
        code.call(name, None, stored, pointer, code.constant(1, "int32"), mask)


def stream(pointer: Vec, value: Vec) -> None:
    """A non-temporal store, which does not read the line first. The vector must be aligned."""
    stored = value.cast("zext", _stored(value.dtype))
    alignment = min(value.lanes * bits_of(value.dtype) // 8, CACHE_LINE)
    pointer.code.do(f"store {stored}, {pointer}, align {alignment}, !nontemporal !0")


def prefetch(pointer: Vec, cache_level: int = 1) -> None:
    """Any address is safe."""
    flags = (pointer.code.constant(flag, "int32") for flag in (0, 4 - cache_level, 1))
    pointer.code.call("llvm.prefetch.p0", None, pointer, *flags)


class Arguments:
    """Reads the words of a launch, one after another."""

    def __init__(self, code: Code) -> None:
        self._code, self._place = code, HEAD_WORDS

    def take(self, dtype: str = "int64") -> Vec:
        self._place += 1
        return load(offset(self._code.words, "int64", self._place - 1), dtype)

    def pointer(self) -> Vec:
        return self.take(POINTER)


@contextmanager
def claims(code: Code) -> Iterator[Vec]:
    """Loops over the chunks that no other thread has, until none is left or a cancel."""
    count = load(offset(code.words, "int64", 1), "int64")
    flag = load(offset(code.words, "int64", 2), POINTER)
    claimed = []

    def claim() -> Vec:
        # Sequentially consistent, which also completes the last chunk's non-temporal stores.
        claimed.append(code.value(f"atomicrmw add {code.words}, i64 1 seq_cst", "int64", 0))
        cancelled = code.value(f"load atomic i64, {flag} monotonic, align 8", "int64", 0)
        wanted: Vec = (claimed[0] < count) & cancelled.equals(0)
        return wanted

    with code.repeating(claim):
        yield claimed[0]

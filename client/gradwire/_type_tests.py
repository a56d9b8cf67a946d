"""Finds the tests that no stand-in can notice: `is`, `isinstance` and `type`.

A trace takes the branch in which such a test is false. So it notes the kinds of value for which the
test is true, and a call with one of those is refused.
"""

import dis
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import CodeType, FrameType, NoneType, UnionType
from typing import Any, NamedTuple, get_args

import numpy as np

from gradwire._errors import TraceError
from gradwire._steps import Named

_UNKNOWN = object()
_LIBRARIES = {*sys.stdlib_module_names, "gradwire", "numpy"}
# An abstract class, such as `numbers.Real`, is not among the bases of those that pass for it.
_USUAL = (int, float, str, list, tuple, range, np.integer, np.floating)
_ENDS_A_CASE = re.compile("JUMP|POP|RETURN|RAISE|STORE")
_WITHOUT_EFFECT = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")


class _TypeOf(NamedTuple):
    stand_in: Named


def refuse_untraced(name: str, value: Any, kinds: Collection[str]) -> None:
    if isinstance(value, Named):
        # A loaded program is being replayed, and the new one inherits its tests.
        value._recording.note_test(value._name, {*kinds})
    elif {_kind_of(value), *(each.__name__ for each in type(value).__mro__)} & {*kinds}:
        raise TraceError(
            f"the function branches on {name} with `is` or by its type, and the branch for "
            f"{value!r} was not traced: decide outside the function, and trace each case"
        )


def _kind_of(value: Any) -> str:
    return str(value) if isinstance(value, bool) else type(value).__name__


@contextmanager
def noting_type_tests() -> Iterator[None]:
    """Reads each function that runs meanwhile. Debuggers use another hook, and keep working."""
    earlier: Any = sys.getprofile()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        # An argument may be rebound by the end, and another name is not bound at the start.
        if event in ("call", "return"):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _LIBRARIES and (code := _instructions_of(frame.f_code)):
                scope = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
                for subject, kinds in _tests_in(code, scope):
                    if isinstance(subject, Named):
                        subject._recording.note_test(subject._name, kinds)

    # A profiler that is written in C could not be put back, unless it is `cProfile`.
    watches = earlier is None or callable(earlier) or hasattr(earlier, "enable")
    if watches:
        sys.setprofile(watch)
    try:
        yield
    finally:
        if watches:
            earlier.enable() if hasattr(earlier, "enable") else sys.setprofile(earlier)


@lru_cache(maxsize=1024)
def _instructions_of(code: CodeType) -> list[dis.Instruction]:
    """None at all if it makes no such test."""
    found = [each for each in dis.get_instructions(code) if each.opname not in _WITHOUT_EFFECT]
    tests = any(e.opname in ("IS_OP", "MATCH_CLASS") or e.opname.endswith("NONE") for e in found)
    return found if tests or {"isinstance", "type"} & {*code.co_names} else []


def _tests_in(
    code: list[dis.Instruction], scope: Mapping[str, Any]
) -> Iterator[tuple[Any, set[str]]]:
    """Follows names, attributes and items on a stack of its own. It calls nothing."""
    stack: list[Any] = []
    subject = _UNKNOWN

    def taken(count: int) -> list[Any]:
        return [stack.pop() if stack else _UNKNOWN for _ in range(count)][::-1]

    for each in code:
        op, argument = each.opname, each.argval
        if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(argument)
        elif "LOAD_FAST" in op or op in ("LOAD_DEREF", "LOAD_GLOBAL"):
            names = argument if isinstance(argument, tuple) else [argument]
            stack += [scope.get(name, _UNKNOWN) for name in names]
        elif op == "LOAD_ATTR":
            stack.append(_attribute(taken(1)[0], argument))
        elif op == "BINARY_SUBSCR" or (op, each.argrepr) == ("BINARY_OP", "[]"):
            stack.append(_item(*taken(2)))
        elif op == "BUILD_TUPLE" or (op, each.argrepr) == ("BINARY_OP", "|"):
            stack.append(tuple(taken(argument if op == "BUILD_TUPLE" else 2)))
        elif op == "COPY":
            # A `match` copies its subject for each case but the last.
            stack.append(subject := stack[-1] if stack else subject)
        elif op.endswith("NONE"):
            yield stack.pop() if stack else subject, {NoneType.__name__}
        elif op == "MATCH_CLASS":
            classes, _ = taken(2)
            yield stack.pop() if stack else subject, _passing(classes)
        elif op in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            (right,), left = taken(1), stack.pop() if stack else subject
            for one, other in ((left, right), (right, left)):
                if isinstance(one, _TypeOf):
                    yield one.stand_in, _passing(other)
                elif op == "IS_OP" and other is not _UNKNOWN:
                    yield one, {_kind_of(other)}
            stack[:] = [_UNKNOWN]
        elif op == "CALL":
            function, *given = taken(argument + 1)
            if function is isinstance and len(given) == 2:
                yield given[0], _passing(given[1])
            stack.append(_TypeOf(given[0]) if function is type and given else _UNKNOWN)
        else:
            # Only the last case of a `match` makes a test with nothing on this stack.
            stack[:] = [] if _ENDS_A_CASE.search(op) else [_UNKNOWN]


def _attribute(of: Any, name: str) -> Any:
    if isinstance(of, Named):
        return _TypeOf(of) if name == "__class__" else _UNKNOWN
    found = inspect.getattr_static(of, name, _UNKNOWN)
    # The members of an enum, and the fields of a named tuple or of a class with slots.
    if isinstance(of, type | tuple) or inspect.ismemberdescriptor(found):
        return getattr(of, name, _UNKNOWN)
    return found


def _item(of: Any, key: Any) -> Any:
    with suppress(LookupError, TypeError):
        if type(of) in (dict, list, tuple) and isinstance(key, int | str):
            return of[key]
    return _UNKNOWN


def _passing(classes: Any) -> set[str]:
    if isinstance(classes, tuple):
        return {kind for each in classes for kind in _passing(each)}
    if isinstance(classes, UnionType) or classes is None:
        return _passing(get_args(classes) or NoneType)
    if not isinstance(classes, type):
        return set()
    with suppress(TypeError):
        if issubclass(Named, classes):
            return set()
        return {classes.__name__, *(each.__name__ for each in _USUAL if issubclass(each, classes))}
    return {classes.__name__}

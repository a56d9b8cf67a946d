"""Reads the value of an op's parameter, as a program's JSON or a call's variable gives it."""

import math
from typing import Any

from app.ops.record import Parameter
from app.tensors import MAX_RANK

_MOST = (1 << 63) - 1
_TRUE, _FALSE = ("1", "on", "t", "true", "y", "yes"), ("0", "off", "f", "false", "n", "no")


def parsed(parameter: Parameter, given: Any) -> Any:
    """Raises `ValueError`, whose text ends a sentence that begins with what was given."""
    match parameter.kind:
        case "integer":
            return _integer(parameter, given)
        case "number":
            return element(given) if parameter.is_element else _number(parameter, given)
        case "text":
            if not isinstance(given, str):
                raise ValueError("it should be a valid string")
            return given
        case "boolean":
            return _boolean(given)
        case "list":
            return _list(parameter, given)
    spellings = (*parameter.choices, *dict(parameter.aliases))
    if given not in spellings:
        *others, last = map(repr, spellings)
        raise ValueError(f"it should be {', '.join(others)} or {last}")
    return dict(parameter.aliases).get(given, given)


def _integer(parameter: Parameter, given: Any) -> int:
    whole, _, fraction = given.strip().partition(".") if isinstance(given, str) else (given, "", "")
    try:
        number = int(whole)
        if fraction.strip("0") or (isinstance(given, float) and number != given):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError("it should be a valid integer") from None
    _check_range(number, parameter.minimum, _MOST)
    return number


def _number(parameter: Parameter, given: Any) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("it should be a valid number") from None
    if not math.isfinite(number):
        raise ValueError("it should be a finite number")
    _check_range(number, *parameter.bounds or (-math.inf, math.inf))
    # -0.0 becomes 0.0, as the cache of plans cannot tell them apart.
    return number + 0.0


def element(given: Any) -> float:
    """A bool, an int if it is written as one and some integer type holds it, or else a float."""
    text = str(given).strip().lower()
    if text in ("true", "false"):
        return text == "true"
    try:
        real = float(text)
    except ValueError:
        raise ValueError("it should be a valid number") from None
    whole = text.removeprefix("-").isdecimal() and len(text) < 22
    return int(text) if whole and -(1 << 63) <= int(text) < 1 << 64 else real


def _check_range(number: float, least: float, most: float) -> None:
    if number < least:
        raise ValueError(f"it should be greater than or equal to {least}")
    if number > most:
        raise ValueError(f"it should be less than or equal to {most}")


def _boolean(given: Any) -> bool:
    word = str(int(given)) if given in (0, 1) else str(given).lower()
    if word not in (*_TRUE, *_FALSE):
        raise ValueError("it should be a valid boolean")
    return word in _TRUE


def _list(parameter: Parameter, given: Any) -> tuple[int, ...]:
    if isinstance(given, str):
        given = given.split(",") if given.strip() else []
    items = [given] if type(given) is int else given
    if not isinstance(items, list) or len(items) > MAX_RANK:
        raise ValueError(f"it should be a list of at most {MAX_RANK} integers")
    return tuple(_integer(parameter, item) for item in items)

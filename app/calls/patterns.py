"""Patterns such as `w.*:model.*`, which name a whole group in `use`, `keep` or `outputs`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from app.errors import Code, Problem, excerpt
from app.formats.common import listed

# A pattern stands for names of one kind: the first that has any which match. So `*` in `use` means
# the inputs, and not their tangents too.
Kinds = Sequence[Collection[str]]

_MOST_PATTERNS = 64


def _matches(parameter: str, pattern: str, kinds: Kinds) -> list[str]:
    prefix = pattern.removesuffix("*")
    for names in kinds:
        if found := [name for name in names if name.startswith(prefix)]:
            return found
    detail = f"{parameter} has the pattern {excerpt(pattern)}, which matches none of"
    raise Problem(Code.INVALID_PARAMETER, f"{detail} {listed(kinds[0])}", parameter)


def _patterns_in(parameter: str, entries: Iterable[str]) -> list[str]:
    patterns = [entry for entry in entries if entry.endswith("*")]
    if len(patterns) > _MOST_PATTERNS:
        detail = f"{parameter} has {len(patterns)} patterns, but the limit is {_MOST_PATTERNS}"
        raise Problem(Code.INVALID_PARAMETER, detail, parameter)
    return patterns


def expanded_pairs(parameter: str, pairs: Mapping[str, str], kinds: Kinds) -> dict[str, str]:
    """A name that is listed wins over a pattern, and a longer pattern over a shorter one."""
    for own, other in pairs.items():
        if own.endswith("*") != other.endswith("*"):
            detail = f"{parameter} has {excerpt(f'{own}:{other}')}, but a pattern ends in * on"
            raise Problem(
                Code.INVALID_PARAMETER, f"{detail} both sides, as in w.*:model.*", parameter
            )
    found = {}
    for pattern in sorted(_patterns_in(parameter, pairs), key=len):
        for name in _matches(parameter, pattern, kinds):
            found[name] = pairs[pattern][:-1] + name[len(pattern) - 1 :]
    return found | {own: other for own, other in pairs.items() if not own.endswith("*")}


def expanded_names(parameter: str, names: Sequence[str], kinds: Kinds) -> tuple[str, ...]:
    groups = {each: _matches(parameter, each, kinds) for each in _patterns_in(parameter, names)}
    return tuple(name for entry in names for name in groups.get(entry, (entry,)))

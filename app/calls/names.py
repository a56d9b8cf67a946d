"""The names that users give to what they store."""

import re

from app.errors import Code, Problem, excerpt

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def check_name(name: str, what: str, field: str | None = None) -> str:
    if not _NAME.fullmatch(name):
        detail = f"{excerpt(name)} cannot name {what}: use 1 to 128 of A-Z a-z 0-9 _ . -"
        raise Problem(Code.INVALID_NAME, detail, field or name[:80])
    return name

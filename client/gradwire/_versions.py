"""Which steps a program's name stands for, as far as this process has seen."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradwire._transport import Transport


@dataclass
class Version:
    digest: str
    is_replaced: bool = False


_LATEST: dict[tuple[str, str | None, str], Version] = {}


def digest_of(source: Mapping[str, Any]) -> str:
    """Lines that have moved do not make it another program."""
    text = json.dumps({**source, "steps": [{**step, "at": None} for step in source["steps"]]})
    return hashlib.sha256(text.encode()).hexdigest()


def version_of(transport: Transport, name: str, source: Mapping[str, Any]) -> Version:
    """For the source that the name has now. A version with other steps is marked as replaced."""
    digest = digest_of({"steps": source["steps"], "outputs": source["outputs"]})
    key = transport.url, transport.key, name
    if (known := _LATEST.setdefault(key, Version(digest))).digest != digest:
        known.is_replaced, _LATEST[key] = True, Version(digest)
    return _LATEST[key]

"""Digests of a program's source. Lines that have moved do not make it another program."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


def digest_of(source: Mapping[str, Any]) -> str:
    return _hashed(json.dumps({**source, "steps": _unplaced(source)}))


def steps_digest(source: Mapping[str, Any]) -> str:
    """As the server computes it, which stores NaN and the infinities as strings."""
    stored = json.loads(json.dumps([_unplaced(source), source["outputs"]]), parse_constant=str)
    return _hashed(json.dumps(stored, sort_keys=True))


def _unplaced(source: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{**step, "at": None} for step in source["steps"]]


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

"""Requests of the Open Inference Protocol that no honest client sends."""

import gzip
import json
import random
import zlib

import numpy as np
import pytest

from app.api.problems import STATUS
from app.calls.inference import options_of
from app.errors import Problem
from app.formats.common import Selection
from app.formats.inference import reading
from app.memory import ALIGNMENT, Memory
from app.ops import OPS
from tests.formats.test_mutations import ROUNDS, SEED, with_wrong_bytes
from tests.support.bodies import LIMITS

SELECTION = Selection(("x", "index"), ("x", "index", "grad_out"))
STRINGS = b"\1\0\0\0a\2\0\0\0bc"


def tensor(name, datatype, shape, content):
    described = {"name": name, "datatype": datatype, "shape": shape}
    if isinstance(content, int):
        return described | {"parameters": {"binary_data_size": content}}
    return described | {"data": content}


def request(*inputs, **members):
    return json.dumps({"inputs": inputs, **members}, separators=(",", ":")).encode()


def read(body, length):
    """By the stages that the server goes through."""
    view = memoryview(bytearray(body))
    envelope, layout = reading.glance(view, length, SELECTION)
    if layout is None:
        memory = Memory(LIMITS.max_call_bytes)
        envelope, tensors = reading.unpack(view, length, SELECTION, LIMITS, memory)
    else:
        assert all(offset % ALIGNMENT == 0 for _, offset in layout.values())
        tensors = {n: np.ndarray(s.shape, s.dtype, view, at) for n, (s, at) in layout.items()}
    options_of(OPS["take"], envelope)
    return tensors


def test_the_shortest_header_leaves_room_to_align_every_tensor():
    names = [f"{item}/x" for item in range(150)]
    header = request(*(tensor(name, "INT8", [], 1) for name in names))
    body = header + bytes(range(150))
    assert reading.glance(memoryview(bytearray(body)), len(header), SELECTION).layout
    assert [each.view(np.uint8) for each in read(body, len(header)).values()] == list(range(150))


@pytest.mark.parametrize(
    ("described", "data", "status"),
    [
        (tensor("x", "FP32", [2], 4), bytes(4), 400),
        (tensor("x", "FP32", [2], 8), bytes(7), 400),
        (tensor("x", "FP32", [2], 8), bytes(9), 400),
        (tensor("x", "FP32", [0, 2**62], 0), b"", 400),
        (tensor("x", "FP32", [-1], 4), bytes(4), 422),
        (tensor("x", "FP8", [1], 1), bytes(1), 422),
        (tensor("x", "FP32", [1], None), b"", 422),
        (tensor("x", "INT8", [1], [300]), b"", 422),
        (tensor("x", "BYTES", [1], -1), b"", 400),
        (tensor("x", "BYTES", [1], 11), STRINGS, 400),
        (tensor("x", "BYTES", [2], 10), STRINGS[:-1], 400),
        (tensor("x", "BYTES", [2**40], 11), STRINGS, 400),
        (tensor("x", "BYTES", [1], [1]), b"", 422),
        (tensor("x", "BYTES", [1], ["a\0"]), b"", 422),
    ],
)
def test_a_lie_is_refused_and_names_its_tensor(described, data, status):
    header = request(described)
    with pytest.raises(Problem, match=r"\bx\b") as raised:
        read(header + data, len(header))
    assert STATUS[raised.value.code] == status


@pytest.mark.parametrize("change", [lambda body: body[:-5], lambda body: body + b"more"])
def test_a_deflated_body_must_end_where_its_stream_does(change):
    with pytest.raises(Problem, match="the deflate body"):
        read(change(zlib.compress(request())), None)


ENVELOPE = {
    "id": "a",
    "parameters": {"axis": 0, "timeout": 10, "binary_data_output": True},
    "outputs": [{"name": "out", "parameters": {"binary_data": False}}],
}
PLAIN = request(tensor("index", "INT8", [3], 3), tensor("x", "FP16", [2, 2], 8), **ENVELOPE)
MIXED = request(
    tensor("index", "BYTES", [2], 11),
    tensor("x", "FP32", [1, 2], [[1, 2.5]]),
    tensor("grad_out", "BYTES", [1], ["a"]),
)
BODIES = {
    "plain": (PLAIN + STRINGS, len(PLAIN)),
    "mixed": (MIXED + STRINGS, len(MIXED)),
    "gzip": (gzip.compress(MIXED + STRINGS, mtime=0), len(MIXED)),
    "deflate": (zlib.compress(MIXED + STRINGS), len(MIXED)),
}
WRONG_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "\ud800", "BYTES", [], [[]], [2**62], {}, [{}]]


def with_a_wrong_value(rng, value):
    if not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(WRONG_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = with_a_wrong_value(rng, value[key])
    return changed


@pytest.mark.parametrize("name", BODIES)
def test_mutated_requests(name):
    rng, (original, original_length) = random.Random(name + SEED), BODIES[name]
    assert read(original, original_length)
    for _ in range(ROUNDS):
        body, length = with_wrong_bytes(rng, original), original_length
        if original.startswith(b"{") and rng.random() < 0.5:
            header = json.dumps(with_a_wrong_value(rng, json.loads(original[:length]))).encode()
            body, length = header + STRINGS, len(header)
        try:
            read(body, length)
        except Problem as problem:
            assert 400 <= STATUS[problem.code] < 500, body
        except Exception as error:
            error.add_note(f"the body: {bytes(body)!r}")
            raise

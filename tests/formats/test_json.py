import json

import numpy as np
import pytest

from app.formats import json as json_format
from app.formats.common import Selection
from app.memory import Memory
from app.tensors import BOOL, NUMBERS, dtype_named
from tests.formats.files import refused
from tests.support.bodies import read, refusal


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ('{"x": [[1, 2], [3, 4]]}', "x", np.float64([[1, 2], [3, 4]])),
        ('{"x": 3}', "x", np.float64(3)),
        ('{"x": [[], []]}', "x", np.zeros((2, 0))),
        ('{"x": ["NaN", "-Infinity", Infinity]}', "x", np.float64([np.nan, -np.inf, np.inf])),
        ('{"x": [true, false]}', "x", np.array([True, False])),
        ('{"x": 9007199254740993}', "x", np.int64(2**53 + 1)),
        ('{"index": [9007199254740993]}', "index", np.int64([2**53 + 1])),
        ('{"index": []}', "index", np.int64([])),
        ('{"index": ["a", "zoë"]}', "index", np.array(["a", "zoë"])),
        ('{"x": {"dtype": "int8", "shape": [2, 1], "data": [1, -2]}}', "x", np.int8([[1], [-2]])),
        ('{"x": {"dtype": "float16", "data": [[0.5]]}}', "x", np.float16([[0.5]])),
        ('{"x": {"dtype": "float32", "shape": [0, 3], "data": []}}', "x", np.zeros((0, 3), "f4")),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reading(text, name, expected, encoding):
    np.testing.assert_array_equal(
        read(f"\r\n {text}".encode(encoding))[name], expected, strict=True
    )


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("[1, 2]", "invalid_value", "object of named tensors"),
        ('{"x": [[1, 2], [3]]}', "invalid_shape", "x[1] has 1 values"),
        ('{"x": [1, [2]]}', "invalid_value", "x[1] is a list"),
        ('{"x": [[1, null]]}', "invalid_value", "x[0][1] is null"),
        ('{"x": null}', "invalid_value", "x is null"),
        ('{"x": ["1"]}', "invalid_value", 'x[0] is "1"'),
        ('{"x": [1, true]}', "invalid_value", "x[1] is true"),
        ('{"x": [1' + "0" * 400 + "]}", "invalid_value", "x[0]"),
        ('{"x": 1, "x": 2}', "duplicate_tensor", "twice"),
        ('{"index": [0, 1.5]}', "invalid_value", "index[1] is 1.5"),
        ('{"index": ["\\ud800"]}', "invalid_value", "index[0]"),
        ('{"x": {"dtype": "uint8", "data": [256]}}', "invalid_value", "x[0] is 256"),
        ('{"x": {"dtype": "float16", "data": [2, 1e6]}}', "invalid_value", "no float16 value"),
        ('{"x": {"dtype": "object", "data": []}}', "invalid_dtype", "float32"),
        ('{"x": {"shape": [1000000000000], "data": [1]}}', "invalid_shape", "holds 1 values"),
        ('{"x": {"values": []}}', "invalid_value", "needs data"),
        ('{"x": ' + "[" * 40 + "]" * 40 + "}", "invalid_shape", "32 dimensions"),
        ('{"x": ' + "[" * 100_000, "damaged_body", "too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(text, code, words):
    refusal(text.encode(), code, words)


def test_text_that_would_swell_in_memory_is_refused_unparsed():
    refusal(b'{"x": [' + b"[]," * 5_000_000, "result_too_large", "JSON")
    refusal(json.dumps({"index": ["a" * 10**5] + ["b"] * 10**5}).encode(), "result_too_large")


def written(**tensors):
    def refuse(word):
        pytest.fail(f"{word} is not JSON")

    return json.loads(json_format.write(tensors, Memory(1 << 20)), parse_constant=refuse)


@pytest.mark.parametrize("dtype", [*NUMBERS, BOOL])
def test_writing_every_dtype(dtype):
    x = np.array([[1, 0]], dtype_named(dtype))
    assert written(x=x, one=x[0, 0, ...], none=x[:, :0]) == {"x": [[1, 0]], "one": 1, "none": [[]]}


def test_writing_what_json_has_no_number_for():
    x = np.float32([[np.nan, 0.1], [-np.inf, np.inf]])
    expected = {"x": [["NaN", 0.1], ["-Infinity", "Infinity"]], "one": "NaN", "ids": ["null"]}
    assert written(x=x, one=x[0, 0, ...], ids=np.array([b"null"])) == expected


def test_ids_that_differ_by_a_last_zero_byte_are_not_merged():
    refused(
        b'{"ids": ["a", "a\\u0000"]}',
        "invalid_value",
        "zero byte",
        selection=Selection((), None, frozenset({"ids"})),
    )

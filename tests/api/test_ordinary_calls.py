"""Calls with no inputs, and with any number of them, over HTTP."""

import io

import numpy as np
import pytest

from tests.support.server import assert_problem, tensors_of


def test_unnamed_arrays_are_the_parts_in_order(server):
    parts, body = [np.full(2, number, np.float32) for number in range(12)], io.BytesIO()
    np.savez(body, *parts, grad_out=np.stack(parts))
    reply = tensors_of(server.call("stack", body.getvalue()))
    np.testing.assert_array_equal(reply["out"], parts)
    np.testing.assert_array_equal(reply["grad_x.11"], parts[11])


def test_parts_may_be_residents_and_differ_by_item(server):
    server.call("arange", b"", stop=2, keep="out:head").raise_for_status()
    body = {"0/x.1": [5], "1/x.1": [6], "1/x.2": [7]}
    reply = tensors_of(server.call("concat", body, use="x.0:head"))
    assert {name: out.tolist() for name, out in reply.items()} == {
        "0/out": [0, 1, 5],
        "1/out": [0, 1, 6, 7],
    }


@pytest.mark.parametrize(
    ("op", "body", "params", "code", "field"),
    [
        ("stack", {"x.0": [1], "x.2": [1]}, {}, "missing_tensor", "x.1"),
        ("stack", {"x.0": [1], "x.01": [1]}, {}, "unknown_tensor", "x.01"),
        ("stack", {"x.0": [1.0], "tangent_x.5": [1.0]}, {}, "missing_tensor", "x.5"),
        ("stack", {"x.0": [1], "x.1": [1], "x.2": ["a"]}, {}, "invalid_dtype", "x.2"),
        ("relu", {"x.0": [1]}, {}, "unknown_tensor", "x.0"),
        ("einsum", {"a": [1]}, {"equation": "i->j"}, "invalid_parameter", "equation"),
        ("clip", {"x": [1]}, {"min": "low"}, "invalid_parameter", "min"),
        ("max", {"x": [1]}, {"axis": 2}, "invalid_parameter", "axis"),
        ("cross_entropy", {"x": [0.0], "labels": 1}, {}, "index_out_of_range", "labels"),
    ],
)
def test_a_refusal_names_its_cause(server, op, body, params, code, field):
    response = server.call(op, body, **params)
    assert_problem(response, 422, code)
    assert response.json()["field"] == field

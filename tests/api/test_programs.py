"""Storing programs, and calling them over HTTP."""

import copy
import json

import numpy as np
import pytest
import torch
from torch_geometric.utils import scatter, softmax

from tests.support.graphs import attention_inputs
from tests.support.layer import LAYER
from tests.support.server import assert_problem, tensors_of


def put(server, name, program):
    return server.send("PUT", f"/v1/programs/{name}", json.dumps(program).encode())


@pytest.mark.parametrize("order", [1, -1])
def test_the_attention_layer_is_as_in_pytorch_geometric(server, order):
    assert put(server, "layer", LAYER | {"steps": LAYER["steps"][::order]}).is_success
    body = attention_inputs(dtype="float32")
    found = tensors_of(server.run("layer", body, nodes=50))

    scores, h, source, target, grad = map(torch.from_numpy, body.values())
    leaves = [scores.requires_grad_(), h.requires_grad_()]
    out = scatter(softmax(scores, target) * h[source], target, dim_size=50)
    expected = [out, *torch.autograd.grad(out, leaves, grad)]
    assert list(found) == ["out", "grad_scores", "grad_h"]
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5, atol=1e-5)


def test_a_program_is_listed_fetched_replaced_and_deleted(server):
    assert put(server, "p", LAYER).json()["variables"] == ["nodes"]
    assert server.client.get("/v1/programs/p").json() == LAYER
    assert "p" in [each["name"] for each in server.client.get("/v1/programs").json()["programs"]]
    assert put(server, "p", {"inputs": ["x"], "steps": [], "outputs": {"same": "x"}}).is_success
    assert server.run("p", b'{"x": [1], "grad_same": 3}').json() == {"same": [1], "grad_x": [3]}
    assert server.client.delete("/v1/programs/p").status_code == 204
    assert_problem(server.run("p", b""), 404, "program_not_found")


def test_variables_numbers_and_indices_in_json(server):
    steps = [
        {"name": "rows", "op": "reshape", "inputs": {"x": "x"}, "params": {"shape": ["$rows", -1]}},
        {"name": "picked", "op": "take", "inputs": {"x": "rows", "index": "i"}},
        {"name": "scaled", "op": "multiply", "inputs": {"a": "picked", "b": "$scale"}},
        {
            "name": "masked",
            "op": "where",
            "inputs": {"condition": "on", "a": "scaled", "b": -np.inf},
        },
        {"name": "sums", "op": "sum", "inputs": {"x": "masked"}, "params": {"axes": "$axes"}},
    ]
    program = {"inputs": ["x", "i", "on"], "steps": steps, "outputs": {"out": "sums"}}
    assert put(server, "v", program).is_success
    body = b'{"x": [1, 2, 3, 4], "i": [1, 0], "on": [[true], [false]]}'
    assert server.run("v", body, rows=2, scale=0.5, axes=1).json() == {"out": [3.5, "-Infinity"]}
    assert server.run("v", body, rows=2, scale=-2.0, axes=1).json() == {"out": [-14, "-Infinity"]}
    assert server.run("v", body, rows=2, scale=1, axes=(0, 1), dry_run=True).json() == {
        "out": {"dtype": "float64", "shape": []}
    }
    for query, code, words in (
        ({"scale": 1}, "invalid_parameter", ["rows"]),
        ({"rows": "two", "scale": 1}, "invalid_parameter", ["step rows", "$rows"]),
        ({"rows": 2, "scale": "x"}, "invalid_parameter", ["step scaled", "scale"]),
        ({"rows": 2, "scale": 1, "size": 1}, "unknown_parameter", ["size", "scale"]),
    ):
        assert_problem(server.run("v", body, axes=1, **query), 422, code, *words)


def test_dropout_follows_from_the_seed_and_the_steps_name(server):
    def masks(names, seed):
        steps = [
            {"name": name, "op": "dropout", "inputs": {"x": "x"}, "params": {"seed": "$seed"}}
            for name in names
        ]
        put(server, "d", {"inputs": ["x"], "steps": steps, "outputs": {n: n for n in names}})
        return tensors_of(server.run("d", {"x": np.ones(99, np.float32)}, seed=seed))

    both = masks("ab", 1)
    assert (both["b"] == masks("b", 1)["b"]).all()
    assert (both["b"] != both["a"]).any() and (both["b"] != masks("b", 2)["b"]).any()


def test_a_wrong_call_names_the_step_and_the_tensor(server):
    put(server, "layer", LAYER)
    body = attention_inputs()
    for change, code, words, field in (
        ({"target": body["target"][1:]}, "invalid_shape", ["step weight"], "target"),
        ({"source": body["source"] / 2}, "invalid_dtype", ["step sent"], "source"),
        ({"h": body["h"].astype("f4")}, "invalid_dtype", ["step messages"], "sent"),
        ({"source": body["source"] + 50}, "index_out_of_range", ["step sent"], "source"),
        ({"grad_out": [1, 2]}, "invalid_shape", ["(50, 3, 5)"], "grad_out"),
        ({"extra": 1}, "unknown_tensor", ["scores, h"], "extra"),
    ):
        assert_problem(server.run("layer", body | change, nodes=50), 422, code, *words, field=field)


def changed(step, **fields):
    program = copy.deepcopy(LAYER)
    program["steps"][step] |= fields
    return program


WRONG = {
    "a cycle": (
        changed(1, inputs={"x": "pooled", "index": "source"}),
        "invalid_program",
        "cycle",
        "sent",
    ),
    "a step that reads itself": (
        changed(2, inputs={"a": "messages", "b": 1}),
        "invalid_program",
        "cycle",
        "messages",
    ),
    "an unknown name": (
        changed(2, inputs={"a": "wait", "b": 1}),
        "invalid_program",
        "step messages",
        "wait",
    ),
    "an unknown result": (
        changed(2, inputs={"a": "sent.out_ids", "b": 1}),
        "invalid_program",
        "step messages",
        "gives out",
    ),
    "an unknown op": (changed(2, op="times"), "invalid_program", "step messages", "times"),
    "an unknown input": (
        changed(2, inputs={"a": 1, "b": 1, "c": 1}),
        "unknown_tensor",
        "step messages",
        "'c'",
    ),
    "a missing input": (
        changed(2, inputs={"a": "sent"}),
        "missing_tensor",
        "step messages",
        "b is missing",
    ),
    "a list as an input": (
        changed(2, inputs={"a": [1], "b": 1}),
        "invalid_program",
        "step messages",
    ),
    "an unknown parameter": (
        changed(1, params={"dim": 0}),
        "unknown_parameter",
        "step sent",
        "axis",
    ),
    "a wrong parameter": (
        changed(3, params={"reduce": "all"}),
        "invalid_parameter",
        "step pooled",
        "'sum'",
    ),
    "a missing parameter": (
        changed(1, op="reshape", inputs={"x": "h"}),
        "invalid_parameter",
        "step sent",
        "shape",
    ),
    "a reserved variable": (
        changed(3, params={"num_segments": "$timeout"}),
        "invalid_name",
        "step pooled",
    ),
    "a gradient's name": (changed(1, name="grad_sent"), "invalid_name", "grad_sent"),
    "a name used twice": (changed(1, name="h"), "invalid_program", "h names more"),
    "an unknown field": (changed(1, parameters={}), "invalid_program", "sent", "parameters"),
    "an unknown output": (LAYER | {"outputs": {"out": "end"}}, "invalid_program", "end"),
    "no output": (LAYER | {"outputs": {}}, "invalid_program", "outputs"),
    "no object": ([], "invalid_program"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_program_is_refused_and_the_old_one_stays(server, name):
    put(server, "wrong", LAYER)
    program, code, *words = WRONG[name]
    assert_problem(put(server, "wrong", program), 422, code, *words)
    assert server.client.get("/v1/programs/wrong").json() == LAYER


@pytest.mark.parametrize("text", [b"", b"{", b"\xff\x00\xfe", b"[" * 100_000])
def test_a_program_that_is_no_json(server, text):
    assert_problem(server.send("PUT", "/v1/programs/wrong", text), 400, "damaged_body")


def test_the_longest_program_runs_and_a_longer_one_is_refused(server):
    def chain(length):
        steps = [
            {"name": f"s{n + 1}", "op": "add", "inputs": {"a": f"s{n}", "b": 1}}
            for n in range(length)
        ]
        return {"inputs": ["s0"], "steps": steps[::-1], "outputs": {"out": f"s{length}"}}

    limit = server.client.get("/v1/limits").json()["max_program_steps"]
    assert put(server, "long", chain(limit)).is_success
    assert server.run("long", b'{"s0": 0, "grad_out": 2}').json() == {"out": limit, "grad_s0": 2}
    assert_problem(put(server, "long", chain(limit + 1)), 413, "program_too_large", "step 's1'")
    assert_problem(
        put(server, "long", LAYER | {"description": "x" * 2**23}), 413, "program_too_large"
    )


def test_programs_that_look_alike_do_not_share_a_plan(server):
    for b, query, expected in (("0", {}, 2), ("$out", {"out": 100}, 101)):
        steps = [
            {"name": "0", "op": "exp", "inputs": {"x": "x"}},
            {"name": "sum", "op": "add", "inputs": {"a": "0", "b": b}},
        ]
        put(server, "alike", {"inputs": ["x"], "steps": steps, "outputs": {"y": "sum"}})
        assert server.run("alike", b'{"x": 0}', **query).json() == {"y": expected}


def test_a_number_that_overflows_comes_back_as_valid_json(server):
    step = b'{"name": "s", "op": "exp", "inputs": {"x": -1e999}}'
    text = b'{"inputs": [], "steps": [%s], "outputs": {"y": "s"}}' % step
    assert server.send("PUT", "/v1/programs/big", text).is_success
    assert '"x": "-Infinity"' in server.client.get("/v1/programs/big").text
    assert server.run("big", b"").is_success


def test_an_alpha_that_integers_cannot_take_exactly_is_refused(server):
    refused = server.call("add", {"a": [0], "b": [1]}, alpha=2**53 + 1)
    assert_problem(refused, 422, "invalid_parameter", field="alpha")

import json
import re

from app.errors import Code
from app.ops import OPS
from tests.support import ROOT


def test_the_committed_openapi_document_is_current(server):
    committed = json.loads((ROOT / "openapi.json").read_text())
    assert server.client.get("/openapi.json").json() == committed, "run `make generate`"


def test_openapi_shows_each_op_with_its_parameters_and_an_example(server):
    document = server.client.get("/openapi.json")
    paths, schemas = document.json()["paths"], document.json()["components"]["schemas"]
    for op in OPS.values():
        operation = paths[f"/v1/ops/{op.name}"]["post"]
        assert {*op.defaults, "outputs", "device"} <= {p["name"] for p in operation["parameters"]}
        assert operation["requestBody"]["content"]["application/json"]["example"] == op.example.body
    assert set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)', document.text)) <= set(schemas)


def test_the_op_list(server):
    assert [op["name"] for op in server.client.get("/v1/ops").json()["ops"]] == list(OPS)
    described = server.client.get("/v1/ops/tensormmul").json()
    assert [each["name"] for each in described["inputs"]] == ["a", "b", "grad_out"]
    assert described["tangents"] == ["tangent_a", "tangent_b", "tangent_grad_out"]


def test_the_docs_page_loads_all_from_the_server(server):
    page = server.client.get("/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) >= 2
    for link in links:
        assert link.startswith("./")
        assert server.client.get(link[1:]).status_code == 200


def test_metrics_count_calls(server):
    server.call("take", {"x": [1], "index": [5]})
    assert server.metric('calls_total{op="take",outcome="index_out_of_range"}') >= 1


def test_the_manual_lists_every_code():
    page = (ROOT / "docs" / "http.md").read_text()
    assert [code for code in Code if f"`{code}`" not in page] == []

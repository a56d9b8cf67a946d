"""What users of an earlier release have stored and written still works.

Each archive here is what record.py saved of one release, and never changes.
"""

import importlib
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from app.errors import Code
from app.tensors import dtype_named
from tests.releases import interface
from tests.support import ROOT
from tests.support.server import COMMAND, Server, clean_environment

RELEASES = ["1"]


def from_json(value):
    if value.keys() == {"dtype", "shape", "data"}:
        return np.array(value["data"], dtype_named(value["dtype"])).reshape(value["shape"])
    return value


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    record = json.loads((folder / "record.json").read_text(), object_hook=from_json)
    return SimpleNamespace(folder=folder, **record)


@pytest.fixture(scope="module")
def server(release, cluster):
    """Today's, on the release's state folder. The old jobs must not expire as the archive ages."""
    with Server(release.folder, "--workers", 1, "--job-retention", 2**32) as running:
        yield running.with_key(release.keys["root"])
        assert "Traceback" not in running.log


@pytest.fixture(scope="module", params=["its client", "today's client"])
def gradwire(request, release):
    """A program written for the release runs with either. The old one is imported unchanged."""

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] == "gradwire"]

    if request.param == "today's client":
        yield importlib.import_module("gradwire")
        return
    todays = {name: sys.modules.pop(name) for name in loaded()}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(release.folder / "client")
        package = importlib.import_module("gradwire")
        assert Path(package.__file__).is_relative_to(release.folder)
        yield package
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(todays)


@pytest.fixture
def as_user(gradwire, server, release):
    return lambda name: gradwire.Client(server.url, release.keys[name])


@pytest.fixture
def ada(as_user):
    with as_user("ada") as client:
        yield client


def with_handles(client, tensors):
    return {
        name: client.tensor(value["resident"]) if isinstance(value, dict) else value
        for name, value in tensors.items()
    }


def assert_results(results, expected, what):
    """To float32's rounding of terms near 1, which may cancel. The record is the reference's."""
    assert list(results) == list(expected), what
    for name, array in expected.items():
        near = {"rtol": 1e-5, "atol": 4e-6} if array.dtype.kind == "f" else {"rtol": 0}
        options = {"strict": True, "err_msg": f"{name} of {what}"}
        np.testing.assert_allclose(results[name], array, **near, **options)


def test_every_route_parameter_flag_and_name_is_still_there(release, server):
    command = [sys.executable, "-m", "gradwire"]
    environment = clean_environment(PYTHONPATH=str(ROOT / "client"))
    today = {
        "routes": interface.of_routes(server.client.get("/openapi.json").json()),
        "ops": interface.of_ops(server.client.get("/v1/ops").json()["ops"]),
        "metrics": interface.of_metrics(server.client.get("/metrics").text),
        "codes": Code,
        "server": interface.of_command("gradwire-server", COMMAND),
        "command": interface.of_command("gradwire", command, environment),
    }
    gone = [line for part in today for line in set(release.interface[part]) - set(today[part])]
    # An object in a reply may gain fields. Each of its old ones has lines of its own.
    assert sorted(line for line in gone if not re.search(r" gives .* defaults to \{", line)) == []
    for page in ("/", "/docs"):
        assert server.client.get(page).headers["content-type"].startswith("text/html")


def test_the_client_has_every_class_function_and_parameter(release, gradwire):
    assert sorted(set(release.interface["client"]) - set(interface.of_client())) == []


def test_keys_and_limits_hold(release, gradwire, server, as_user):
    assert as_user("root").admin.limits("bob").items() >= release.limits.items()
    with pytest.raises(gradwire.LimitExceeded):
        as_user("bob").put("large", np.zeros(release.limits["max_storage_bytes"]))
    for client, code in (
        (as_user("bob"), "forbidden"),
        (as_user("eve"), "unauthorized"),
        (gradwire.Client(server.url, key=""), "unauthorized"),
    ):
        with pytest.raises(gradwire.AccessDenied) as refused:
            client.admin.usage()
        assert refused.value.code == code


def test_stored_tensors_have_their_bits_and_their_owners(release, gradwire, ada, as_user):
    listed = {each.name: [each.shared, each.ttl] for each in ada.tensors()}
    assert listed == {name: release.listed[name] for name in release.tensors}
    for name, array in release.tensors.items():
        got = ada.tensor(name).numpy()
        assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    bob = as_user("bob")
    assert bob.tensor("ada/source").numpy().tolist() == release.tensors["source"].tolist()
    for tensor, status in ((bob.tensor("ada/h"), 404), (ada.tensor("lost"), 410)):
        with pytest.raises(gradwire.NotFound) as missing:
            tensor.numpy()
        assert missing.value.status == status


def test_ops_and_stored_programs_give_the_same_values_and_gradients(release, ada):
    assert {name: ada.program(name).source for name in release.programs} == release.programs
    for call in release.calls:
        results = ada.call(call["name"], with_handles(ada, call["tensors"]), **call["params"])
        assert_results(results, call["results"], f"{call['name']} with {call['params']}")


@pytest.mark.parametrize("kind", ["done", "halfway", "waiting"])
def test_jobs_end_with_the_right_results(release, ada, kind):
    job = release.jobs[kind]
    shared = with_handles(ada, job["shared"])
    again = ada.submit(job["name"], job["items"], shared, idempotency_key=kind, **job["params"])
    assert again.id == job["id"]
    status = again.wait(120)
    assert (status.state, status.finished) == ("done", len(job["items"]))
    refused = {item: "index_out_of_range" for item, r in enumerate(job["results"]) if r is None}
    assert {item: error.code for item, error in status.errors.items()} == refused
    for results, expected in zip(again.result(partial=True), job["results"], strict=True):
        assert_results(results or {}, expected or {}, f"the job of {job['name']}")


def test_a_cancelled_job_stays_so(release, ada):
    assert ada.job(release.jobs["cancelled"]["id"]).status().state == "cancelled"
    assert [job.id for job in ada.jobs()] == [
        release.jobs[kind]["id"] for kind in ("done", "halfway", "cancelled", "waiting")
    ]


def test_a_training_loop_stores_traces_and_keeps(gradwire, as_user):
    client = as_user("root")
    w = client.put("w", np.float32([4, -2]))
    loss = client.trace(lambda w, y: ((w - y) ** 2).sum(), "loss")
    step = client.trace(lambda w, g, *, rate: w - rate * g, "step")
    for expected in (32, 8, 2):
        value, g = loss.value_and_grad(w, np.float32([0, 2]), wrt="w", keep_grad="g")
        assert value == expected
        step(w, g, rate=0.25, keep=w)
    assert w.persist("best").numpy().tolist() == [0.5, 1.5]
    rows = client.batch("gather", [{"index": [1]}, {"index": [0, 0]}], shared={"x": w})
    assert [row["out"].tolist() for row in rows] == [[1.5], [0.5, 0.5]]
    job = client.submit(loss, {"w": w, "y": np.float32([0, 0])})
    assert job.result(120)["out"] == 2.5
    for stored in (job, w, g, loss, step, client.tensor("best")):
        stored.delete()
    assert client.tensors() == client.programs() == client.jobs() == []


def test_pytorch_and_jax_get_their_gradients(gradwire, as_user):
    import jax
    import torch

    x, expected = np.float32([0, 0]), [0.25, -0.25]
    with as_user("root") as client:
        leaf = torch.tensor(x, requires_grad=True)
        gradwire.torch.function(client, "softmax")(leaf)[0].backward()
        assert leaf.grad.tolist() == expected
        softmax = gradwire.jax.function(client, "softmax")
        assert jax.jit(jax.grad(lambda x: softmax(x)[0]))(x).tolist() == expected


def test_the_command_runs_files(release, gradwire, server, tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.float32([[0, 1], [0, 1]]))
    environment = clean_environment(
        PYTHONPATH=str(Path(gradwire.__file__).parents[1]),
        GRADWIRE_URL=server.url,
        GRADWIRE_KEY=release.keys["bob"],
    )
    for words in ("run softmax a.npy b.npy axis=0 -o out", "status", "ops scatter", "tensors"):
        command = [sys.executable, "-m", "gradwire", *words.split()]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for name in "ab":
        assert np.load(tmp_path / f"out/{name}.npz")["out"].tolist() == [[0.5, 0.5]] * 2

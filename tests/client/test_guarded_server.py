"""One server with TLS, keys and small limits."""

import pickle
import re
import subprocess

import numpy as np
import pytest

import gradwire
from tests.support.server import COMMAND, PATIENT, Server, clean_environment, wait_for

CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
    "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


class SecureServer(Server):
    def _announced_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on https://\S+:(\d+)", self.log)
        return found and found[1]


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """The clients of ada, an admin, and of bob."""
    folder = tmp_path_factory.mktemp("guarded")
    subprocess.run(CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
    create, env = [*COMMAND, "keys", "create", "--state-dir", folder / "state"], clean_environment()
    keys = [
        subprocess.check_output([*create, *words], text=True, env=env)
        for words in (["ada", "--admin"], ["bob"])
    ]
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--workers", 1]
    flags += ["--max-body-bytes", 1 << 24]
    with SecureServer(folder, *flags, command=PATIENT, ready=False) as server:
        url = f"https://127.0.0.1:{server.port}"
        ada, bob = (gradwire.Client(url, key, ca_file=folder / "cert.pem") for key in keys)
        with ada, bob:
            wait_for(ada.ready, seconds=300)
            yield ada, bob


def test_tls_carries_large_bodies_and_checks_the_certificate(users, monkeypatch):
    ada, x = users[0], np.arange(1e6)
    ada.close()
    assert np.array_equal(ada.reshape(x, -1), x)
    monkeypatch.delenv("GRADWIRE_CA_FILE", raising=False)
    with pytest.raises(gradwire.ConnectionFailed, match="CERTIFICATE_VERIFY_FAILED"):
        gradwire.Client(ada.url, "").limits()


def test_an_early_refusal_ends_a_huge_upload(users):
    terabyte = np.broadcast_to(np.float32(1), (1 << 19, 1 << 19))
    with pytest.raises(gradwire.LimitExceeded) as caught:
        users[0].softmax(terabyte)
    assert (caught.value.status, caught.value.code) == (413, "body_too_large")
    assert users[0].limits()["max_body_bytes"] == 1 << 24


def test_sharing(users):
    ada, bob = users
    handle = ada.put("table", [1.0, 2.0], share=True)
    shared = bob.tensor("ada/table")
    assert bob.sum(shared) == 3 and shared.shape == (2,)
    assert shared.persist("mine").info().owner == "bob"
    with pytest.raises(gradwire.AccessDenied):
        shared.delete()
    with pytest.raises(ValueError, match="another server or user"):
        bob.sum(handle)
    assert [each.name for each in ada.tensors("*")] == ["table", "bob/mine"]


def test_an_admins_routes(users):
    ada, bob = users
    with pytest.raises(gradwire.AccessDenied, match="only an admin"):
        bob.admin.usage()
    default = ada.admin.limits("bob")
    assert ada.admin.set_limits("bob", max_storage_bytes=8) == default | {"max_storage_bytes": 8}
    with pytest.raises(gradwire.LimitExceeded) as caught:
        bob.put("large", np.ones(100))
    assert caught.value.status == 507
    assert ada.admin.set_limits("bob", max_storage_bytes=None) == default
    job = bob.submit("exp", {"x": 0})
    job.wait()
    assert [each.id for each in ada.jobs("bob")] == [job.id]
    assert ada.admin.stop("bob")["jobs"] == 0
    assert ada.admin.usage()["bob"]["storage_bytes"] > 0


def test_a_shared_program_exposes_no_tensor_that_is_not_shared(users):
    ada, bob = users
    secret, table = ada.put("secret", [2.0]), np.ones(20_000)
    bob.put("secret", [100.0])

    def scaled(x):
        return x * secret * table

    ada.trace(scaled, "scaled")
    for attempt in (lambda: bob.load("ada/scaled"), lambda: bob.call("ada/scaled", {"x": 1.0})):
        with pytest.raises(gradwire.NotFound) as refusal:
            attempt()
        assert bob.programs("*") == [] and refusal.value.code == "program_not_found"

    ada.trace(scaled, "scaled", share=True)
    assert [(each["name"], each["shared"]) for each in bob.programs("ada")] == [
        ("ada/scaled", True)
    ]
    calls = (
        lambda: bob.load("ada/scaled")(3.0),
        lambda: bob.call("ada/scaled", {"x": 3.0})["out"],
        lambda: bob.submit("ada/scaled", {"x": 3.0}).result()["out"],
    )
    for call in calls:
        with pytest.raises(gradwire.NotFound, match="secret"):
            call()
    with pytest.raises(gradwire.InvalidRequest):
        bob.call("ada/scaled", {"x": 1.0, "captured_1": 1.0}, keep={"default:captured_1": "k"})
    with pytest.raises(gradwire.Error):
        bob.load("ada/scaled").delete()

    secret.persist(share=True)
    assert [call()[0] for call in calls] == [6, 6, 6]
    ada.load("ada/scaled").delete()
    assert bob.programs("*") == []
    for job in bob.jobs():
        bob.job(job.id).delete()
    secret.delete(), bob.tensor("secret").delete()


def test_a_pickle_keeps_its_owner(users, monkeypatch):
    ada, bob = users
    w, bobs = ada.put("w", [2.0]), bob.put("w", [100.0])
    programs = ada.trace(lambda x: x * w, "f", share=True), bob.trace(lambda x: x - bobs, "f")
    saved = pickle.dumps((ada, w, programs[0]))
    monkeypatch.setenv("GRADWIRE_KEY", bob._transport.key)
    client, handle, program = pickle.loads(saved)
    assert client.tensor("w").numpy() == 100
    for use in (handle.numpy, lambda: client.exp(handle), lambda: program([3.0])):
        with pytest.raises(gradwire.NotFound, match="ada/w"):
            use()
    for change in (handle.delete, program.delete, lambda: client.exp(0.0, keep=handle)):
        with pytest.raises(gradwire.Error):
            change()
    w.persist(share=True)
    assert (handle.numpy(), program([3.0]), bobs.numpy()) == (2, 6, 100)
    monkeypatch.setenv("GRADWIRE_KEY", ada._transport.key)
    assert [each.name for each in pickle.loads(saved)[1:]] == ["w", "f"]
    for stored in (w, bobs, *programs):
        stored.delete()

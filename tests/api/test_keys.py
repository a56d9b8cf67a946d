import sqlite3
import subprocess

import pytest

from tests.support.server import COMMAND, Server, assert_problem, clean_environment

BODY = b'{"x": [1]}'


def command(*arguments, env=None):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=clean_environment(**(env or {})),
        timeout=60,
    )


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_keys_are_made_and_revoked_on_a_running_server(tmp_path):
    with Server(tmp_path, "--workers", 1) as server:

        def keys(*arguments):
            return command("keys", *arguments, "--state-dir", server.state_dir)

        assert server.call("softmax", BODY).status_code == 200
        printed = keys("create", "--admin", "ada").stdout
        key = printed.strip()
        assert printed == f"{key}\n" and len(key) > 40
        assert "has a key already" in keys("create", "ada").stderr

        for headers in (None, bearer("gw_wrong"), {"authorization": key}):
            refused = server.call("softmax", BODY, headers)
            assert_problem(refused, 401, "unauthorized")
            assert refused.headers["www-authenticate"] == "Bearer"
        assert server.call("softmax", BODY, bearer(key) | {"host": "gpu-box"}).status_code == 200
        for path in ("/v1/ops", "/v1/limits", "/metrics", "/nowhere"):
            assert server.client.get(path).status_code == 401
        for path in (
            "/healthz",
            "/readyz",
            "/docs",
            "/openapi.json",
            "/docs-assets/swagger-ui.css",
        ):
            assert server.client.get(path).status_code == 200
        assert keys("list").stdout.split()[:2] == ["ada", "admin"]

        assert keys("revoke", "ada").returncode == 0
        assert keys("revoke", "ada").returncode == 1
        assert "revoked" in keys("list").stdout
        assert server.call("softmax", BODY, bearer(key)).status_code == 401
        assert server.call("softmax", BODY).status_code == 401
        second = keys("create", "ada").stdout.strip()
        assert server.call("softmax", BODY, bearer(second)).status_code == 200
        assert second not in keys("list").stdout

    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert key.encode() not in file.read_bytes()
    with Server(tmp_path, "--workers", 1, ready=False) as restarted:
        assert restarted.client.get("/v1/ops", headers=bearer(key)).status_code == 401
        assert restarted.client.get("/v1/ops", headers=bearer(second)).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "localhost.evil.example"},
        {"origin": "http://evil.example"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
    ],
)
def test_with_no_keys_other_sites_are_refused(server, headers):
    assert_problem(server.call("softmax", BODY, headers), 403, "forbidden", "keys create")


def test_with_no_keys_the_servers_own_pages_may_call_it(server):
    assert server.call("softmax", BODY, {"origin": server.url}).status_code == 200


def test_with_no_keys_it_listens_on_loopback_only(tmp_path):
    refused = command("--host", "0.0.0.0", "--port", 0, "--state-dir", tmp_path)
    assert refused.returncode == 1 and "keys create" in refused.stderr


def test_a_newer_state_folder_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "gradwire.db").execute("PRAGMA user_version = 99").connection.close()
    refused = command("keys", "list", "--state-dir", tmp_path)
    assert refused.returncode == 1 and "format 99" in refused.stderr


def test_mistakes_in_the_set_up_get_one_line(server, tmp_path):
    (tmp_path / "file").touch()
    for arguments, env, words in (
        (("--port", server.port), {}, "cannot listen"),
        ((), {"GRADWIRE_WORKERS": "many"}, "GRADWIRE_WORKERS: 'many'"),
        (("--state-dir", tmp_path / "file"), {}, "cannot be used"),
        (("keys", "create", "a/b"), {}, "no valid name"),
    ):
        refused = command(*arguments, env={"GRADWIRE_STATE_DIR": str(tmp_path)} | env)
        assert refused.returncode == 1
        assert words in refused.stderr and refused.stderr.count("\n") == 1

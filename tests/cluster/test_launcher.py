import subprocess
from pathlib import Path

import pytest

from app.errors import SetupError
from app.pool.cluster.launcher import own_address, ray_environment
from tests.support.server import COMMAND, clean_environment


def test_reports_and_probes_are_off_whatever_the_environment_says(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    environment = ray_environment()
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["RAY_USAGE_STATS_REPORT_URL"] == ""
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_AUTH_MODE"] == "token"
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text().strip() == "{}"


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("0.0.0.0", "give its network address"),
        # Like a machine's name on Debian, it comes to loopback without saying so.
        ("127.257", "at 127.0.1.1: give its network address"),
        ("192.0.2.1", "is no address of this machine"),
    ],
)
def test_a_node_refuses_an_address_where_others_would_not_find_it(host, words):
    assert own_address("127.0.0.1") == "127.0.0.1"
    with pytest.raises(SetupError, match=words):
        own_address(host)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ray", "127.0.0.1"], "is not HOST:PORT"),
        (["--ray", "127.0.0.1:1", "--port", "0"], "set RAY_AUTH_TOKEN"),
        (["node", "--head", "127.0.0.1:1"], "set RAY_AUTH_TOKEN"),
    ],
)
def test_a_mistake_in_setting_up_is_one_line(tmp_path, flags, words):
    env = clean_environment(HOME=str(tmp_path), GRADWIRE_STATE_DIR=str(tmp_path))
    env = {name: value for name, value in env.items() if not name.startswith("RAY_")}
    ended = subprocess.run([*COMMAND, *flags], env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode and words in ended.stderr and "Traceback" not in ended.stderr

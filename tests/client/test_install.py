"""The package as users get it, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT
from tests.support.server import clean_environment

OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")
PROBE = """
import pathlib, sys, gradwire
assert gradwire.__file__.startswith(sys.prefix)
assert pathlib.Path(gradwire.__file__).with_name("py.typed").exists()
print(gradwire.Client().softmax([1, 1]))
assert not {"app", "numba", "fastapi", "cupy", "torch", "jax", "pyarrow"} & set(sys.modules)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_is_light_and_works(server, tmp_path, origin):
    def run(*command, cwd=tmp_path):
        env = clean_environment(GRADWIRE_URL=server.url, PYTHONPATH="")
        return subprocess.check_output(list(map(str, command)), cwd=cwd, env=env, text=True)

    source, built = (
        tmp_path / "source",
        shutil.ignore_patterns("__pycache__", "*.egg-info", "build"),
    )
    shutil.copytree(ROOT / "client", source / "client", ignore=built)
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source / "client")
        package = next(tmp_path.glob("gradwire-*.whl"))
    else:
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Test", cwd=source)
        package = f"git+{source.as_uri()}#subdirectory=client"

    venv.create(tmp_path / "env")
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run("env/bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, package)
    shutil.rmtree(source)

    assert run("env/bin/python", "-c", PROBE) == "[0.5 0.5]\n"
    (tmp_path / "in.json").write_text('{"x": [0, 0]}')
    assert json.loads(run("env/bin/gradwire", "run", "softmax", "in.json")) == {"out": [0.5, 0.5]}

"""The package as users get it, away from the checkout."""

import json
import shutil

import pytest

from tests.support import ROOT
from tests.support.installing import install_source, run

PROBE = """
import pathlib, sys, gradwire
assert gradwire.__file__.startswith(sys.prefix)
assert pathlib.Path(gradwire.__file__).with_name("py.typed").exists()
print(gradwire.Client().softmax([1, 1]))
assert not {"app", "numba", "fastapi", "cupy", "torch", "jax", "pyarrow"} & set(sys.modules)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_is_light_and_works(server, tmp_path, origin):
    built = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT / "client", tmp_path / "source/client", ignore=built)
    programs = install_source(tmp_path, origin, "gradwire", subdirectory="client")

    def use(program, *arguments):
        return run(programs / program, *arguments, cwd=tmp_path, GRADWIRE_URL=server.url)

    assert use("python", "-c", PROBE) == "[0.5 0.5]\n"
    (tmp_path / "in.json").write_text('{"x": [0, 0]}')
    assert json.loads(use("gradwire", "run", "softmax", "in.json")) == {"out": [0.5, 0.5]}

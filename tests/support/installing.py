"""Installs a package as its users do, with no network."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.support.server import clean_environment

_OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def run(*command, cwd=None, **variables):
    env = clean_environment(PYTHONPATH="", **variables)
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=env, text=True)


def install_source(folder, origin, distribution, subdirectory=""):
    """From `folder/source`, which it removes, by way of a wheel or git.

    The new environment borrows its dependencies from this one. Gives its `bin`.
    """
    source = folder / "source"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *_OFFLINE, source / subdirectory, cwd=folder)
        package = next(folder.glob(f"{distribution}-*.whl"))
    else:
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Test", cwd=source)
        package = f"git+{source.as_uri()}" + (subdirectory and f"#subdirectory={subdirectory}")

    venv.create(folder / "env")
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    programs = folder / "env/bin"
    run(programs / "python", "-m", "pip", "install", "--ignore-installed", *_OFFLINE, package)
    shutil.rmtree(source)
    return programs

"""Runs the examples of a page as its reader would, in a process that reaches only one server."""

import doctest
import gc
import io
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout

from tests.support import ROOT

_CONFINED = ROOT / "tests/support/confined"
_PYTHON = shlex.quote(sys.executable)
# A shell finds only these commands, so a block that would install something fails instead.
_TOOLS = ("bash", "cat", "cut", "env", "grep", "gzip", "head", "ls", "mkdir", "tr", "wc")
_SCRIPTS = {
    "python": f'exec {_PYTHON} "$@"',
    "gradwire": f'exec {_PYTHON} -m gradwire "$@"',
    # Whatever host a URL names, curl connects to the test's server.
    "curl": f'exec {shutil.which("curl")} -s --fail-with-body --connect-to "::$TEST_SERVER" "$@"',
    "gradwire-server": (
        f'case "$1" in keys|backup|check) exec {_PYTHON} "{ROOT}/gradwire_server.py" "$@"; esac\n'
        "echo an example may not start a server or a node; exit 1"
    ),
}


def confine():
    runpy.run_path(str(_CONFINED / "sitecustomize.py"), run_name="confined")


def run(page, examples, home, address, state_dir):
    """Python blocks share a namespace, and all blocks share a folder and the environment."""
    _replace_environment(_set_up(home, address, state_dir))
    os.chdir(home / "work")
    namespace = {"__name__": "__main__"}
    try:
        for example in examples:
            code = example.code.replace("localhost:8000", address)
            place = f"{page}:{example.line}"
            if example.language == "python":
                with redirect_stdout(io.StringIO()) as stdout:
                    # The blank lines make a traceback show the page's own lines.
                    exec(compile("\n" * (example.line - 1) + code, page, "exec"), namespace)
                printed = stdout.getvalue()
            else:
                status, printed = _run_shell(code, home / "environment")
                # A page may show a refusal.
                assert status == 0 or example.output, f"{place} ended with {status}:\n{printed}"
            if example.output is not None:
                assert _matches(example.output, printed), f"{place} printed:\n{printed}"
    finally:
        # Some of the client's objects delete tensors as they go, which the next page must not see.
        namespace.clear()
        gc.collect()


def _set_up(home, address, state_dir):
    """Makes the reader's home folder, and gives their environment."""
    (home / "work").mkdir()
    (commands := home / "bin").mkdir()
    for name in _TOOLS:
        (commands / name).symlink_to(shutil.which(name, path=os.defpath))
    for name, script in _SCRIPTS.items():
        (commands / name).write_text(f"#!/bin/sh\n{script}\n")
        (commands / name).chmod(0o755)
    return {
        "HOME": str(home),
        "PATH": str(commands),
        "PYTHONPATH": os.pathsep.join(map(str, (_CONFINED, ROOT, ROOT / "client"))),
        "TEST_SERVER": address,
        "GRADWIRE_URL": address,
        "GRADWIRE_STATE_DIR": str(state_dir),
    }


def _run_shell(code, saved):
    done = subprocess.run(
        ["bash", "-aeo", "pipefail", "-c", f"trap 'env -0 > {saved}' EXIT\n{code}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    _replace_environment(dict(each.split("=", 1) for each in saved.read_text().split("\0")[:-1]))
    return done.returncode, done.stdout.decode(errors="replace")


def _replace_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def _matches(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)

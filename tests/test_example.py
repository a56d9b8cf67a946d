"""The Cora example, on a small graph of the same kind."""

import re
import subprocess
import sys

import numpy as np

from tests.support import ROOT
from tests.support.server import clean_environment


def run_example(*arguments):
    command = [sys.executable, ROOT / "examples/cora.py", *map(str, arguments)]
    environment = clean_environment(PYTHONPATH=str(ROOT / "client"))
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_it_learns_what_only_the_neighbours_can_tell(server, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    hints = np.where(rng.random(300) < 0.6, labels, rng.integers(0, 3, 300))
    source = rng.integers(0, 300, 6000)
    train, validation, test = np.split(np.arange(300), [90, 150])
    assert (hints == labels)[test].mean() < 0.8
    np.savez(
        tmp_path / "graph.npz", features=np.eye(3)[hints], labels=labels, source=source,
        target=3 * rng.integers(0, 100, 6000) + labels[source],
        train=train, validation=validation, test=test,
    )  # fmt: skip
    plot = tmp_path / "plot.png"
    done = run_example(tmp_path / "graph.npz", "--url", server.url, "--epochs", 25, "--plot", plot)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy ([\d.]+)%", done.stdout)[1]) > 95
    assert "25/25" in done.stderr and plot.read_bytes().startswith(b"\x89PNG")
    assert not [name for name in server.listed() if name.startswith("cora-")]

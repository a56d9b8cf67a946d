import json
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from tests.support import ROOT
from tests.support.server import clean_environment

X = np.arange(6.0).reshape(2, 3)
# Ctrl-C at a known moment: as the second result is about to get its name.
INTERRUPTED = """
import os, signal, sys
from gradwire._command import main
signal.signal(signal.SIGINT, signal.default_int_handler)
renames = []
def watch(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".part"):
        renames.append(event)
        if len(renames) == 2:
            signal.raise_signal(signal.SIGINT)
sys.addaudithook(watch)
sys.exit(main())
"""


@pytest.fixture
def gradwire(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = clean_environment(GRADWIRE_URL=client.url, PYTHONPATH=str(ROOT / "client"))

    def run(line, status=0, start=("-m", "gradwire")):
        command = [sys.executable, *start, *line.split()]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return run


def test_one_file(gradwire, client):
    np.save("x.npy", X)
    gradwire("run sum x.npy -o new/y.npy axes=0")
    assert np.load("new/y.npy").tolist() == [3, 5, 7] and os.listdir("new") == ["y.npy"]
    assert json.loads(gradwire("run sum x.npy")) == {"out": 15}
    assert gradwire("run sum x.npy keep=out:total -o none.npy") == ""
    assert client.tensor("total").numpy() == 15 and not os.path.exists("none.npy")

    pyarrow.parquet.write_table(
        pa.table({"v": [1.0, 2, 4], "user": ["b", "a", "b"]}), "k=1.parquet"
    )
    gradwire("run segment_reduce k=1.parquet columns=x:v,segment_ids:user compact=true -o y.arrow")
    assert pa.ipc.open_stream("y.arrow").read_all()["out"].to_pylist() == [2, 5]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run softmax x.npy axis=5 -o y.npy", 1, "axis is 5"),
        ("run softmax x.npy -o y.csv", 1, "must end in one of"),
        ("run softmax x.npy -o results", 1, "in / for a folder"),
        ("run softmax . -o results", 1, "name its files"),
        ("run softmax gone.npy", 1, "gone.npy: No such file"),
        ("run softmax x.npy -o link.npy", 1, "never overwritten"),
        ("run softmax x.npy link.npy format=npy -o .", 1, "never overwritten"),
        ("run softmax x.npy link.npy axsi=0 -o out", 1, "no parameter 'axsi'"),
        ("run softmax x.npy --axis 0", 2, "unrecognized"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(gradwire, line, status, words):
    np.save("x.npy", X)
    os.symlink("x.npy", "link.npy")
    (printed,) = gradwire(line, status).splitlines()
    assert words in printed
    assert sorted(os.listdir()) == ["link.npy", "x.npy"] and np.array_equal(np.load("x.npy"), X)


def test_many_files_are_done_again_only_when_something_changed(gradwire, client, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.npy", "sub/a.npy", "b.npy"):
        np.save(name, X)
    np.savez("b.npz", a=X)
    (tmp_path / "bad.npy").write_text("no tensor")
    client.put("shift", 1.0)
    jobs, line = client.jobs(), "run add bad.npy a.npy sub/a.npy b.npy b.npz use=b:shift -o out"

    printed = gradwire(line, 1)
    assert "gradwire: bad.npy: " in printed and "4 done, 0 up to date, 1 failed" in printed
    for name in ("a.npz", "sub/a.npz", "b.npy.npz", "b.npz.npz"):
        assert_allclose(np.load(f"out/{name}")["out"], X + 1)

    np.save("a.npy", -X)
    (tmp_path / "b.npy").write_text("spoiled")
    os.remove("out/sub/a.npz")
    printed = gradwire(line, 1)
    assert "2 done, 1 up to date, 2 failed" in printed
    assert_allclose(np.load("out/a.npz")["out"], 1 - X)
    assert "out/b.npy.npz is left as it was" in printed
    assert_allclose(np.load("out/b.npy.npz")["out"], X + 1)
    np.save("b.npy", X)
    assert "0 done, 4 up to date, 1 failed" in gradwire(line, 1)

    gradwire("run add a.npy use=b:shift alpha=2 -o out")
    assert_allclose(np.load("out/a.npz")["out"], 2 - X)
    client.put("shift", 5.0)
    gradwire("run add a.npy use=b:shift alpha=2 -o out")
    assert_allclose(np.load("out/a.npz")["out"], 10 - X)
    assert len(client.jobs()) == len(jobs)


def test_a_run_goes_on_after_ctrl_c_with_the_jobs_that_it_had_made(gradwire, client):
    for number in range(10):
        np.save(f"{number}.npy", X + number)
    client.trace(lambda x: -x, "flip")
    jobs, line = client.jobs(), f"run flip {' '.join(sorted(os.listdir()))} format=npy -o out"
    assert "interrupted" in gradwire(line, 128 + signal.SIGINT, ("-c", INTERRUPTED))
    assert sorted(os.listdir("out")) == [".gradwire-journal", "0.npy"]
    assert len(client.jobs()) == len(jobs) + 8

    assert "9 done, 1 up to date, 0 failed" in gradwire(line)
    assert all(np.array_equal(np.load(f"out/{n}.npy"), -X - n) for n in range(10))
    assert len(client.jobs()) == len(jobs)

    client.trace(lambda x: 2 * x, "flip")
    assert "1 done" in gradwire("run flip 0.npy format=npy -o out")


def test_many_scipy_files_give_scipy_files(gradwire):
    for size in (1, 2):
        scipy.sparse.save_npz(f"{size}.npz", scipy.sparse.csr_array(np.ones((size, size))))
    line = "run sparse_softmax 1.npz 2.npz format=scipy -o out"
    assert "2 done" in gradwire(line) and "2 up to date" in gradwire(line)
    assert_allclose(scipy.sparse.load_npz("out/2.npz").toarray(), np.full((2, 2), 0.5))


def test_listings(gradwire, client):
    client.put("weights", X, share=True)
    client.trace(lambda x, *, by: x * by, "scale")
    job = client.submit("exp", {"x": X})
    job.wait()
    for line, words in {
        "ops": "segment_softmax x, segment_ids Softmax over",
        "ops scatter": "include_self=boolean",
        "ops scale": "variables by",
        "tensors": "weights float64 (2, 3) 48 B cpu durable, shared",
        "jobs": f"{job.id} - exp done 1/1",
        f"--url {client.url} status": "state ready",
        "run --help": "examples:",
    }.items():
        assert words in " ".join(gradwire(line).split())

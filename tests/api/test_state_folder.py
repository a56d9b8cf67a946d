"""A state folder that is damaged, copied or restored gives right answers or clear errors."""

import json
import shutil
import sqlite3
import subprocess
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from app.store import database
from app.store.cleanup import holding_off_removals
from tests.api.test_durability import HEAVY, ONE_WORKER, WEIGHTS, paused_midway
from tests.support import ROOT
from tests.support.server import (
    ASYNC,
    COMMAND,
    Server,
    assert_problem,
    clean_environment,
    npy,
    rows_of,
    tensors_of,
    wait_for,
)

NAMES = ("sound", "changed", "cut", "gone")
# Not 0 to 39, so that they cannot be guessed.
NUMBERS = range(100, 180, 2)
ITEMS = {f"{item}/x": np.float32(item) for item in NUMBERS}


def command(state_dir, *words):
    environment = clean_environment(GRADWIRE_STATE_DIR=str(state_dir), GRADWIRE_PORT="0")
    words = [*COMMAND, *map(str, words)]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=100)


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


def file_of(state_dir, name):
    ((file,),) = rows_of(state_dir, f"SELECT file FROM tensors WHERE name = '{name}'")
    return state_dir / "tensors" / file


def folder_of(state_dir, job):
    return state_dir / job.removeprefix("/v1/")


def flip(path, place):
    with path.open("r+b") as file:
        file.seek(place, 0 if place >= 0 else 2)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def cut(path, size):
    with path.open("r+b") as file:
        file.truncate(size)


def failures(server, job):
    """Of a job that has ended, whose counts must add up."""
    ended = server.ended(job)
    assert (ended["finished"], ended["failed"]) == (ended["items"], len(ended["errors"]))
    assert {error["code"] for error in ended["errors"].values()} <= {"tensor_lost"}
    return set(ended["errors"])


def items_in(server, job):
    return {name.partition("/")[0] for name in tensors_of(server.client.get(f"{job}/result"))}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A backup that was taken in the middle of a job, and the folder after that job's end."""
    folder = tmp_path_factory.mktemp("made")
    backup = folder / "backup"
    with Server(folder, *ONE_WORKER) as server:
        server.client.put("/v1/programs/heavy", json=HEAVY)
        for name in (*NAMES, "churned"):
            server.put(name, np.arange(1000.0))
        server.put("w", WEIGHTS)
        expected = tensors_of(server.run("heavy", ITEMS, use="w:w"))
        small = [server.submit("relu", {"0/x": [1.0], "1/x": [2.0]}) for _ in range(2)]
        assert [server.ended(job)["state"] for job in small] == ["done", "done"]
        worker = server.hold_the_worker()
        job = server.run("heavy", ITEMS, ASYNC, use="w:w").headers["location"]
        paused_midway(server, job)

        def churn():
            while not over.is_set():
                server.put("churned", np.arange(1000.0))

        over, churner = threading.Event(), threading.Thread(target=churn)
        churner.start()
        try:
            ran = [command(server.state_dir, *words) for words in (["backup", backup], ["check"])]
        finally:
            over.set()
            churner.join()
        assert [(each.returncode, each.stdout.count("\n")) for each in ran] == [(0, 1)] * 2, ran
        worker.resume()
        server.ended(job)
    finished = rows_of(backup, f"SELECT item FROM job_items WHERE job = '{job[9:]}'")
    left = set(map(str, NUMBERS)) - {item for (item,) in finished}
    assert 0 < len(left) < 40
    return SimpleNamespace(
        backup=backup, final=server.state_dir, job=job, small=small, expected=expected, left=left
    )


@pytest.fixture
def state(made, tmp_path):
    """The backup, restored."""
    return shutil.copytree(made.backup, tmp_path / "state")


def test_a_backup_of_a_running_server_is_whole(made, state, tmp_path):
    assert file_of(made.backup, "w").stat().st_nlink == 2
    assert not any(path.stat().st_mode & 0o077 for path in contents(made.backup))
    with Server(tmp_path, *ONE_WORKER) as server:
        for name in (*NAMES, "churned"):
            assert server.fetch(name).tolist() == list(range(1000))
        assert failures(server, made.job) == set()
        assert tensors_of(server.client.get(f"{made.job}/result")) == made.expected

        # As a backup does: what is deleted meanwhile stays until it ends.
        needed = [file_of(state, "sound"), folder_of(state, made.job) / "results"]
        with holding_off_removals(state):
            assert server.put("sound", [0]).is_success and server.client.delete(made.job).is_success
            assert all(path.exists() for path in needed)
        wait_for(lambda: not any(path.exists() for path in needed))


def test_backup_and_check_refuse_a_wrong_folder(state, tmp_path):
    for state_dir, words, cause in (
        (state, ("backup", state), "not empty"),
        (state, ("backup", state / "jobs/copy"), "among the files"),
        (tmp_path / "typo", ("backup", tmp_path / "new"), "is missing"),
        (tmp_path / "typo", ("check",), "is missing"),
        (tmp_path / "typo", ("keys", "revoke", "ada"), "is missing"),
    ):
        before = contents(tmp_path)
        refused = command(state_dir, *words)
        assert refused.returncode == 1 and cause in refused.stderr
        assert contents(tmp_path) == before


def test_keys_say_when_the_folder_is_new_and_its_loss_shows(tmp_path):
    folder = tmp_path / "typo"
    listed = command(folder, "keys", "list")
    assert (listed.returncode, listed.stdout, folder.exists()) == (0, "", False)
    for ran in (listed, command(folder, "keys", "create", "ada")):
        assert f"no server has used {folder}" in ran.stderr
    (folder / "gradwire.db").unlink()
    # A folder of release 1 has only its reserve to show that it was used.
    (old := tmp_path / "old").mkdir()
    (old / "reserve").touch()
    before = contents(tmp_path)
    for refused in (command(folder), command(old, "keys", "list")):
        assert refused.returncode == 1 and "is missing, but the folder has had" in refused.stderr
    assert contents(tmp_path) == before


def test_check_reads_the_npy_headers(state):
    for name, old, new in (("changed", b"<f8", b"<i8"), ("cut", b"1000", b"1001")):
        path = file_of(state, name)
        path.write_bytes(path.read_bytes().replace(old, new, 1))
    flip(file_of(state, "gone"), 0)
    checked = command(state, "check")
    lines = sorted(checked.stdout.splitlines())
    assert checked.returncode == 1
    for line, cause in zip(lines, ("not match the database", "(1001,)", "not begin"), strict=True):
        assert cause in line


def without_its_log(path):
    """What a copy of the main file alone can be, as the log may hold all that was ever written."""
    path.unlink()
    sqlite3.connect(path).execute("PRAGMA journal_mode = WAL").connection.close()


@pytest.mark.parametrize(
    ("harm", "words", "cause"),
    [
        (lambda path: path.unlink(), [], "is missing"),
        (lambda path: path.unlink(), ["keys", "list"], "is missing"),
        (lambda path: cut(path, 0), ["keys", "create", "admin", "--admin"], "is empty"),
        (lambda path: cut(path, 0), ["check"], "is empty"),
        (without_its_log, ["keys", "list"], "is empty"),
        (lambda path: path.write_bytes(bytes(8192)), ["backup", "copy"], "is damaged"),
    ],
)
def test_files_with_no_database_are_refused_and_untouched(state, harm, words, cause):
    harm(state / "gradwire.db")
    before = contents(state)
    refused = command(state, *words)
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1
    assert cause in refused.stderr and "restore a backup" in refused.stderr
    assert contents(state) == before


def test_an_old_database_beside_newer_files(made, state, tmp_path):
    """As when the database and the folders are copied one after the other."""
    for name in ("tensors", "jobs"):
        shutil.rmtree(state / name)
        shutil.copytree(made.final / name, state / name)
    unknown = file_of(made.final, "churned")
    checked = command(state, "check")
    assert checked.returncode == 1
    for words in ("inputs are missing", "tensor churned", f"{unknown.name}; the next start"):
        assert words in checked.stdout
    for _ in range(2):
        with Server(tmp_path, *ONE_WORKER, ready=False) as server:
            assert failures(server, made.job) == made.left
            assert items_in(server, made.job) == set(map(str, NUMBERS)) - made.left
            assert "churned" not in server.listed()
    (aside,) = state.glob("set-aside/*/*/*")
    assert (aside.name, aside.read_bytes()) == (unknown.name, unknown.read_bytes())


def test_damaged_tensors_and_results_are_never_served(made, state, tmp_path):
    flip(file_of(state, "changed"), -5)
    cut(file_of(state, "cut"), 5000)
    file_of(state, "gone").unlink()
    flipped, short = (folder_of(state, job) / "results" for job in made.small)
    whole = short.read_bytes()
    flip(flipped, 0)
    cut(short, 0)
    cut(folder_of(state, made.job) / "results", 2)
    last = max(made.left)
    manifest = json.loads((folder_of(state, made.job) / "manifest.json").read_text())
    flip(folder_of(state, made.job) / "inputs", manifest["inputs"][f"{last}/x"][1])

    before = contents(state)
    checked = command(state, "check")
    assert checked.returncode == 1 and len(checked.stdout.splitlines()) == 7, checked.stdout
    assert contents(state) == before

    with Server(tmp_path, *ONE_WORKER) as server:
        assert not {"cut", "gone"} & server.listed().keys()
        for name, cause in (("changed", "checksum"), ("cut", "cut short"), ("gone", "missing")):
            for response in (
                server.call("relu", b"", use=f"x:{name}"),
                server.call("relu", b"", ASYNC, use=f"x:{name}"),
                server.client.get(f"/v1/tensors/{name}"),
                server.client.post(f"/v1/tensors/{name}/persist"),
                server.send("POST", f"/v1/tensors/{name}/persist", **{"as": "copy"}),
            ):
                assert_problem(response, 410, "tensor_lost", cause)
                assert f"the file of {name} " in response.text
        assert list(server.listed()) == ["churned", "sound", "w"]
        assert server.put("cut", [1]).is_success and server.fetch("cut").tolist() == [1]
        # A change while the server runs shows too.
        server.fetch("sound")
        flip(file_of(state, "sound"), -5)
        assert_problem(server.client.get("/v1/tensors/sound"), 410, "tensor_lost", "checksum")

        # The job had not ended, so it computes again what its file has lost.
        assert failures(server, made.job) == {last}
        right = {name: value for name, value in made.expected.items() if name != f"{last}/out"}
        assert tensors_of(server.client.get(f"{made.job}/result")) == right
        assert_problem(server.client.get(f"{made.small[0]}/result"), 410, "tensor_lost", "checksum")
        assert items_in(server, made.small[0]) == {"1"}
        assert server.ended(made.small[1])["state"] == "failed"
        assert_problem(server.client.get(f"{made.small[1]}/result"), 410, "tensor_lost")

    assert str(flipped) in command(state, "check").stdout

    # Files that are put back count again.
    short.write_bytes(whole)
    flip(file_of(state, "changed"), -5)
    with Server(tmp_path, *ONE_WORKER, ready=False) as server:
        assert [failures(server, job) for job in made.small] == [{"0"}, set()]
        assert items_in(server, made.small[1]) == {"0", "1"}
        assert server.fetch("changed").tolist() == list(range(1000))


def test_what_a_crash_left_is_removed_and_not_set_aside(state, tmp_path):
    replaced = file_of(state, "sound")
    with Server(tmp_path, *ONE_WORKER, ready=False) as server, holding_off_removals(state):
        # Their files outlive their rows, as they do while a call uses them.
        server.put("sound", [1.0])
        job = server.client.get("/v1/jobs").json()["jobs"][0]["id"]
        server.client.delete(f"/v1/jobs/{job}")
        # And this write cannot get its row.
        with database.connect(state) as rival, server.connect() as connection:
            rival.execute("BEGIN IMMEDIATE")
            before = set((state / "tensors").iterdir())
            body = npy([1.0])
            head = f"PUT /v1/tensors/new HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n".encode() + body)
            (unfinished,) = wait_for(lambda: set((state / "tensors").iterdir()) - before)
            server.crash()
        rival.close()
    left = [replaced, state / "jobs" / job, unfinished]
    assert all(path.exists() for path in left)
    with Server(tmp_path, *ONE_WORKER, ready=False):
        assert not any(path.exists() for path in (*left, state / "set-aside"))
        assert not list((state / "pending").iterdir())


def test_a_folder_of_format_2(tmp_path):
    with tarfile.open(ROOT / "tests/releases/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    record, state = json.loads((tmp_path / "record.json").read_text()), tmp_path / "state"
    # Its own release may still be running on it, and may be wanted back.
    for words in (["backup", tmp_path / "backup"], ["check"], ["keys", "list"]):
        assert command(state, *words).returncode == 0
    assert [rows_of(f, "PRAGMA user_version") for f in (state, tmp_path / "backup")] == [[(2,)]] * 2

    # Restored without their inputs: that release has ended one since, as if all was well.
    jobs = [record["jobs"][kind]["id"] for kind in ("halfway", "waiting")]
    for job in jobs:
        (state / "jobs" / job / "manifest.json").unlink()
    with database.connect(state, upgrade=False) as old:
        old.execute("UPDATE jobs SET state = 'done', ended = created WHERE id = ?", jobs[:1])
    old.close()
    succeeded = rows_of(
        state, f"SELECT item FROM job_items WHERE job = '{jobs[0]}' AND results > ''"
    )

    flags = (*ONE_WORKER, "--job-retention", 2**32)
    with Server(tmp_path, *flags, ready=False) as server:
        ada = server.with_key(record["keys"]["ada"])
        halfway, waiting = (ada.ended(f"/v1/jobs/{job}") for job in jobs)
        assert halfway["failed"] == len(halfway["errors"]) == halfway["items"] - len(succeeded) > 0
        assert (waiting["state"], waiting["failed"]) == ("failed", waiting["items"])
        ada.fetch("h")
    assert rows_of(state, "PRAGMA user_version") == [(database.FORMAT_VERSION,)]
    flip(file_of(state, "h"), -1)
    checked = command(state, "check")
    assert checked.returncode == 1 and "tensor ada/h" in checked.stdout

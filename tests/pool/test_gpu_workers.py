"""A real server with two emulated GPUs behind a stand-in for the driver."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.soak.loads import chain
from tests.support import ROOT
from tests.support.gpu import EMULATOR
from tests.support.server import Server, assert_problem, suspend, tensors_of, wait_for

SMALL = {"x": np.zeros(2, np.float32), "grad_out": [1, 0]}

_DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = atoi(getenv("GPUS")); return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGet(int* device, int number) { *device = number; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  int capability = device == 1 && getenv("CAPABILITY") ? atoi(getenv("CAPABILITY")) : 90;
  *value = which == 75 ? capability / 10 : capability % 10;
  return 0;
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "GPUS": "2"}


@pytest.fixture(scope="module")
def fault_file(tmp_path_factory):
    return tmp_path_factory.mktemp("fault") / "now"


@pytest.fixture(scope="module")
def box(tmp_path_factory, driver, fault_file):
    env = driver | {
        "PYTHONPATH": str(EMULATOR),
        "EMULATED_GPU_BYTES": str(40_000_000),
        "EMULATED_GPU_FAULT_FILE": str(fault_file),
        "EMULATED_GPU_HOLD_FILE": str(fault_file.with_name("hold")),
    }
    with Server(tmp_path_factory.mktemp("box"), "--workers", 1, env=env) as running:
        yield running


def worker_of(server, device):
    return next(worker for worker in server.workers if worker.cmdline()[-1] == device)


def auto_device_of_a_large_product(server):
    side = 300 * os.cpu_count()
    square = {"a": np.zeros((side, side), np.float32)}
    response = server.call("tensordot", square, axes=1, columns="a:a,b:a", dry_run=True)
    return response.headers["gradwire-device"]


def test_each_gpu_has_one_worker(box):
    assert sorted(worker.cmdline()[-1] for worker in box.workers) == ["cpu", "cuda:0", "cuda:1"]
    for device in ("cuda:0", "cuda:1"):
        response = box.call("softmax", SMALL, device=device)
        assert tensors_of(response)["grad_x"].tolist() == [0.25, -0.25]
        assert response.headers["gradwire-device"] == device
    refused = box.call("softmax", SMALL, device="cuda:2")
    assert_problem(refused, 422, "device_unavailable", "cuda:0, cuda:1")


def test_cuda_takes_the_gpu_that_is_free(box):
    held = worker_of(box, "cuda:0")
    suspend(held)
    with ThreadPoolExecutor(1) as client:
        first = client.submit(box.call, "softmax", SMALL, device="cuda")
        wait_for(lambda: box.metric("workers_busy") == 1)
        assert box.call("softmax", SMALL, device="cuda").headers["gradwire-device"] == "cuda:1"
        held.resume()
        assert first.result().headers["gradwire-device"] == "cuda:0"


def test_auto_takes_a_gpu_only_where_it_saves_more_than_the_copies_cost(box):
    def chosen(op, body, **params):
        return box.call(op, body, **params).headers["gradwire-device"]

    assert chosen("softmax", {"x": np.zeros((2000, 2000), np.float32)}) == "cpu"
    assert chosen("tensordot", {"a": np.eye(8), "b": np.eye(8)}, axes=1) == "cpu"
    assert auto_device_of_a_large_product(box) == "cuda:0"


def test_too_little_device_memory_fails_that_call_alone(box):
    workers = box.workers
    body = {"x": np.float32([1]), "segment_ids": [110_000_000]}
    assert_problem(box.call("segment_reduce", body, device="cuda:0"), 507, "device_memory_full")
    assert box.call("softmax", SMALL, device="cuda:0").status_code == 200
    assert box.workers == workers


def test_what_is_kept_stays_on_its_gpu_draws_calls_there_and_moves_when_needed(box):
    def device_of(response):
        assert response.is_success, response.text
        return response.headers["gradwire-device"]

    box.put("one", np.float32([1, 1]))
    box.call("add", {"b": np.float32([0, 1])}, use="a:one", keep="out:w", device="cuda:1")
    assert box.listed()["w"]["device"] == "cuda:1"
    for device in ("auto", "cuda"):
        assert (
            device_of(box.call("add", b"", use="a:w,b:one", keep="out:w", device=device))
            == "cuda:1"
        )
    for device in ("cuda:0", "cpu"):
        response = box.call("relu", b"", use="x:w", device=device)
        assert (device_of(response), tensors_of(response)["out"].tolist()) == (device, [3, 4])
    box.call("add", {"b": 1}, use="a:w", keep="out:w")
    batch = {"0/b": 0, "1/b": 1}
    assert tensors_of(box.call("add", batch, use="a:w"))["1/out"].tolist() == [5, 6]
    box.ended(job := box.submit("add", batch, use="a:w"))
    assert tensors_of(box.client.get(f"{job}/result"))["1/out"].tolist() == [5, 6]
    assert box.fetch("w").tolist() == [4, 5]


def test_copies_of_durable_tensors_make_way_on_a_full_gpu(box):
    for number in range(3):
        box.put(f"large{number}", np.full((4_000_000, 1), number, np.float32))
    for number in (0, 1, 2, 0):
        response = box.call("gather", {"index": [-1]}, use=f"x:large{number}", device="cuda:0")
        assert tensors_of(response)["out"].tolist() == [[number]]
    for number in range(3):
        box.client.delete(f"/v1/tensors/large{number}")


def test_cached_groupings_alone_make_way_too(box):
    """The ids are kept on the GPU, so there is no copy to drop. Their sorted order takes 19 MB."""
    ids = np.arange(800_000)[::-1] % 3
    box.call("add", {"a": ids, "b": 0}, keep="out:ids", device="cuda:0").raise_for_status()
    rows = {"x": np.ones((len(ids), 1), np.int8)}
    box.call("segment_reduce", rows, use="segment_ids:ids", device="cuda:0").raise_for_status()
    large = {"x": np.ones((5_000_000, 1), np.float32), "index": [0]}
    assert tensors_of(box.call("gather", large, device="cuda:0"))["out"].tolist() == [[1]]
    box.client.delete("/v1/tensors/ids")


def test_auto_takes_a_gpu_for_a_large_call_whose_tensors_need_not_travel(box):
    box.put("scores", np.zeros((2000, 2000), np.float32))
    for keep, device in (({"keep": "out:p"}, "cuda"), ({}, "cpu")):
        response = box.call("softmax", b"", use="x:scores", dry_run=True, **keep)
        assert response.headers["gradwire-device"].startswith(device)


def test_a_spoiled_context_restarts_its_worker_and_readyz_says_so(box, fault_file):
    spoiled = worker_of(box, "cuda:1")
    box.put("doomed", [1.0])
    box.call("softmax", SMALL, keep="out:doomed,grad_x:fetched", device="cuda:1")
    box.fetch("fetched")
    (hold := fault_file.with_name("hold")).touch()
    fault_file.touch()
    assert_problem(box.call("softmax", SMALL, device="cuda:1"), 500, "worker_died", "on the GPU")
    assert_problem(box.client.get("/readyz"), 503, "starting", "cuda:1")
    assert box.call("softmax", SMALL, device="cuda").headers["gradwire-device"] == "cuda:0"
    hold.unlink()
    assert box.call("softmax", SMALL, device="cuda:1").status_code == 200
    assert box.client.get("/readyz").status_code == 200
    assert_problem(box.call("relu", b"", use="x:doomed"), 410, "tensor_lost", "doomed")
    assert box.fetch("fetched").tolist() == [0.25, -0.25]
    assert worker_of(box, "cuda:1") != spoiled and "illegal memory access" in box.log


def test_what_is_kept_on_a_gpu_is_saved_at_a_stop(tmp_path, driver):
    env = driver | {"PYTHONPATH": str(EMULATOR), "GPUS": "1"}
    with Server(tmp_path, "--workers", 1, env=env) as server:
        server.call("softmax", SMALL, keep="out:w", device="cuda")
        assert server.listed()["w"]["device"] == "cuda:0"
    (file,) = (server.state_dir / "tensors").iterdir()
    assert np.load(file).tolist() == [0.5, 0.5] and "saved 1 kept" in server.log


def test_long_calls_of_two_users_take_turns_on_one_gpu(tmp_path, driver, clients):
    def phase(response, name):
        return float(response.headers["server-timing"].split(f"{name};dur=")[1].split(",")[0])

    env = driver | {"PYTHONPATH": str(EMULATOR), "GPUS": "1"}
    with Server(tmp_path, "--workers", 1, env=env) as server:
        users = [server.as_user(name) for name in ("ann", "bob", "eve")]
        worker, calls = worker_of(server, "cuda:0"), []
        for user in users:
            user.send("PUT", "/v1/programs/long", chain(["negative", "cumsum"] * 200))
        suspend(worker)
        for value, user in enumerate(users, 1):
            body = {"x": np.float32([0, value])}
            calls.append(clients.submit(user.run, "long", body, device="cuda"))
            wait_for(
                lambda: (
                    users[0].metric("workers_busy") + users[0].metric("queued_calls") == len(calls)
                )
            )
        worker.resume()
        assert [tensors_of(call.result())["out"].tolist() for call in calls] == [
            [0, 1],
            [0, 2],
            [0, 3],
        ]
        # The first call found the worker idle, so it has waited only if it gave way.
        assert phase(calls[0].result(), "queue") > 20

        body = {"x": np.full(100_000, -1, np.float32)}
        assert users[0].call("negative", body, device="cuda", format="json").json() == {
            "out": [1] * 100_000
        }
        assert users[0].metric("worker_restarts") == 0 and "Traceback" not in server.log


def test_a_gpu_whose_worker_cannot_start_is_reported_and_avoided(tmp_path, driver):
    env = driver | {"GPUS": "1", "PYTHONPATH": str(EMULATOR), "EMULATED_GPU_BYTES": "0"}
    with Server(tmp_path, "--workers", 1, env=env, ready=False) as server:
        wait_for(lambda: "can start" in server.call("softmax", SMALL, device="cuda").text, 120)
        wait_for(lambda: server.call("softmax", SMALL).status_code == 200, 300)
        assert_problem(server.client.get("/readyz"), 503, "starting", "cuda:0")
        assert auto_device_of_a_large_product(server) == "cpu"


@pytest.mark.parametrize(
    ("capability", "installed", "expected"),
    [("75", 13, "2, extra='cuda13'"), ("70", 12, "2, extra='cuda12'"), ("70", 13, "uninstall")],
)
def test_an_old_card_needs_the_build_for_cuda_12(tmp_path, driver, capability, installed, expected):
    (folder := tmp_path / f"cupy_cuda{installed}x-14.2.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: cupy-cuda{installed}x")
    script = "import sys; from app.kernels.cuda.driver import find_gpus\n"
    script += "sys.path = [p for p in sys.path if 'site-packages' not in p]; print(find_gpus())"
    env = driver | {"CAPABILITY": capability, "PYTHONPATH": f"{tmp_path}:{EMULATOR}"}
    found = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=ROOT, text=True)
    assert expected in found


def test_with_no_gpu_cuda_is_refused_with_the_reason(tmp_path, driver):
    with Server(tmp_path, "--workers", 1, env=driver | {"GPUS": "0"}) as server:
        refused = server.call("softmax", SMALL, device="cuda")
        assert_problem(refused, 422, "device_unavailable", "finds no GPU", field="device")


def test_with_a_gpu_but_no_cupy_the_log_says_what_to_install(tmp_path, driver):
    script = "import sys; sys.modules['cupy'] = None; import gradwire_server as s; s.main()"
    with Server(tmp_path, command=[sys.executable, "-c", script], env=driver, cwd=ROOT) as server:
        assert "pip install 'cupy-cuda13x[ctk]'" in server.log
        assert_problem(
            server.call("softmax", SMALL, device="cuda"), 422, "device_unavailable", "CuPy"
        )
        assert server.call("softmax", SMALL).status_code == 200

"""Records a release for test_releases.py, from a clean checkout of it.

    git worktree add ../release COMMIT
    .venv/bin/python tests/releases/record.py ../release tests/releases/2.tar.xz

The archive has the release's client, a state folder as `kill -9` left it, and `record.json`: the
interface, the folder's keys, and what the release's reference back end gave for each call.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import interface
import numpy as np

CHECKOUT, ARCHIVE = (Path(argument).resolve() for argument in sys.argv[1:])
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "client")]

import gradwire  # noqa: E402
from app.errors import Code  # noqa: E402
from app.store import database  # noqa: E402
from app.store.keys import Keys  # noqa: E402
from app.tensors import dtype_named  # noqa: E402
from gradwire import ops  # noqa: E402
from tests.samples import SAMPLERS  # noqa: E402
from tests.support.server import COMMAND, Server, suspend  # noqa: E402

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def attention(h, w, a, source, target, *, nodes, p, seed):
    z = (h @ w).reshape(-1, 2, 3)
    score = (z * a).sum(2)
    weight = ops.segment_softmax(ops.leaky_relu(score[source] + score[target], slope=0.2), target)
    messages = ops.dropout(weight, p=p, seed=seed).reshape(-1, 2, 1) * z[source]
    out = ops.elu(ops.segment_reduce(messages, target, num_segments=nodes)).reshape(-1, 6)
    return {"out": out, "loss": -ops.log_softmax(out, axis=1).mean()}


def pooling(x, groups):
    """The data decides a size, and the gradient of a maximum is shared among ties."""
    largest = ops.segment_reduce(ops.relu(x), groups, reduce="max")
    mean = ops.segment_reduce(ops.tanh(x), groups, reduce="mean")
    return ops.concat(largest, mean / (1 + ops.exp(mean)) ** 0.5, axis=1)


def call(client, name, tensors, **params):
    results = client.call(name, tensors, device="numpy", **params)
    return {"name": name, "tensors": tensors, "params": params, "results": results}


def calls_of_ops(client):
    """Each op's example, and small random calls until no new value of a parameter turns up."""
    for op in client.ops():
        example = op["example"]
        tensors = {name: np.asarray(value) for name, value in example["body"].items()}
        for each in op["inputs"]:
            if each["name"] in tensors and "float32" in each["dtypes"]:
                tensors[each["name"]] = tensors[each["name"]].astype(np.float32)
        yield call(client, op["name"], tensors, **example["params"])
    seen = set()
    for sampler in SAMPLERS.values():
        for seed in range(300):
            sample = sampler.sample(seed, "float32")
            words = [each for each in sample.params.items() if isinstance(each[1], str | bool)]
            features = {(sample.op, each) for each in (*words, *sample.params, None)}
            if features - seen and 12 <= sum(map(np.size, sample.tensors.values())) <= 60:
                seen |= features
                yield call(client, sample.op, sample.tensors, **sample.params)


def store_tensors(ada):
    tensors = {
        "h": floats(5, 4),
        "w": floats(4, 6),
        "half": floats(3).astype(np.float16),
        "brain": floats(2, 2).astype(dtype_named("bfloat16")),
        "number": np.array(np.pi),
        "wide": np.array([2**63 + 1, 5], np.uint64),
        "mask": np.array([True, False]),
        "empty": np.zeros((0, 3), np.int8),
    }
    ada.put_all(tensors)
    tensors["source"] = ada.put("source", [0, 1, 2, 3, 4, 0, 2, 2], share=True).numpy()
    tensors["fading"] = ada.put("fading", floats(2), ttl=2**31).numpy()
    tensors["saved"] = ada.exp(ada.tensor("h"), keep="lost").persist("saved").numpy()
    return tensors


def job(client, name, items, shared, **params):
    """With no results for an item that is refused."""
    results = []
    for item in items:
        try:
            results.append(client.call(name, item | shared, device="numpy", **params))
        except gradwire.InvalidRequest:
            results.append(None)
    return {"name": name, "items": items, "shared": shared, "params": params, "results": results}


def submit(client, job, key):
    arguments = (job["name"], job["items"], job["shared"])
    job["id"] = (handle := client.submit(*arguments, idempotency_key=key, **job["params"])).id
    return handle


def fill(server):
    keys = {
        name: server.as_user(name, name == "root").key for name in ("root", "ada", "bob", "eve")
    }
    with closing(database.connect(server.state_dir)) as connection:
        Keys(connection).revoke("eve")
    root, ada = (gradwire.Client(server.url, keys[name]) for name in ("root", "ada"))
    limits = root.admin.set_limits("bob", max_calls=7, max_storage_bytes=4096)
    record = {"keys": keys, "limits": {n: limits[n] for n in ("max_calls", "max_storage_bytes")}}
    record["tensors"] = store_tensors(ada)
    record["listed"] = {each.name: [each.shared, each.ttl] for each in ada.tensors()}
    record["programs"] = {f.__name__: ada.trace(f, f.__name__).source for f in (attention, pooling)}

    graph = {name: ada.tensor(name) for name in ("h", "w", "source")}
    graph |= {"target": np.array([1, 1, 0, 4, 4, 4, 2, 1]), "grad_loss": np.float32(2)}
    variables = {"nodes": 5, "p": 0.25, "seed": 7}
    layer = graph | {"a": floats(2, 3), "grad_out": floats(5, 6)}
    groups = {"x": floats(6, 2).round(), "groups": np.array([3, 0, 0, 3, 1, 0])}
    record["calls"] = [
        call(ada, "attention", layer, **variables),
        call(ada, "pooling", groups | {"grad_out": floats(4, 4)}),
        *calls_of_ops(ada),
    ]

    rows = [{"index": np.array(index)} for index in ([1, 1, 4], [99], [0])]
    heads = [{"a": floats(2, 3)} for _ in range(100)]
    jobs = record["jobs"] = {
        "done": job(ada, "gather", rows, {"x": graph["h"], "grad_out": np.float32(1)}),
        "halfway": job(ada, "attention", heads, graph, outputs=["loss", "grad_a"], **variables),
        "waiting": job(ada, "softmax", [{"x": floats(2, 3)}], {"grad_out": floats(2, 3)}, axis=0),
        "cancelled": job(ada, "exp", [{"x": floats(2)}], {}),
    }
    submit(ada, jobs["done"], "done").wait()
    server.client = server.with_key(keys["root"]).client
    worker = server.hold_the_worker()
    halfway = submit(ada, jobs["halfway"], "halfway")
    while not halfway.status().finished:
        worker.resume()
        time.sleep(0.001)
        suspend(worker)
        time.sleep(0.1)
    assert halfway.status().finished < len(heads)
    submit(ada, jobs["cancelled"], "cancelled").cancel()
    assert not submit(ada, jobs["waiting"], "waiting").status().finished

    client = ([sys.executable, "-m", "gradwire"], os.environ | {"PYTHONPATH": sys.path[1]})
    record["interface"] = {
        "routes": [*interface.of_routes(server.client.get("/openapi.json").json())],
        "ops": [*interface.of_ops(ada.ops())],
        "metrics": [*interface.of_metrics(server.client.get("/metrics").text)],
        "codes": [*Code],
        "server": [*interface.of_command("gradwire-server", COMMAND)],
        "command": [*interface.of_command("gradwire", *client)],
        "client": [*interface.of_client()],
    }
    record["interface"] = {part: sorted(set(lines)) for part, lines in record["interface"].items()}
    return record


def as_json(value):
    if isinstance(value, gradwire.Tensor):
        return {"resident": value.name}
    data = value.astype(float) if value.dtype.name == "bfloat16" else value
    return {"dtype": value.dtype.name, "shape": value.shape, "data": data.ravel().tolist()}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name else member


def main():
    subprocess.run(["git", "diff", "--exit-code", "--stat", "HEAD"], cwd=CHECKOUT, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=CHECKOUT, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        with Server(folder, "--workers", 1) as server:
            record = {"commit": commit, **fill(server)}
            server.crash()
        Path(folder, "record.json").write_text(json.dumps(record, default=as_json))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(CHECKOUT / "client/gradwire", "client/gradwire", filter=anonymous)
            for name in ("state", "record.json"):
                archive.add(Path(folder, name), name, filter=anonymous)


if __name__ == "__main__":
    main()

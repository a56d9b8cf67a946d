"""The segment and sparse ops against a plain loop of PyTorch, NumPy or SciPy over the segments."""

# ruff: noqa: E501
import math

import numpy as np
import pytest
import scipy.sparse
import torch

from app.errors import Problem
from tests.samples import SAMPLERS
from tests.support.compute import run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def members(tensors, params):
    """The rows of each segment."""
    if "offsets" in tensors:
        lengths = np.diff(tensors["offsets"].astype(np.int64))
        ids, count = np.repeat(np.arange(len(lengths)), lengths), len(lengths)
    else:
        ids, count = tensors["segment_ids"], params.get("num_segments")
    kept = ids != params.get("ignore_index")
    if params.get("compact") or "masked" in params:
        wanted = np.unique(ids[kept])
    else:
        wanted = range(max(ids[kept].tolist(), default=-1) + 1 if count is None else count)
    return [np.flatnonzero(kept & (ids == each)) for each in wanted]


def pooled(rows, reduce, correction=0, **_):
    if len(rows) == 0:
        return rows.sum(0) + {"prod": 1, "logsumexp": -math.inf}.get(reduce, 0)
    if reduce in ("var", "std"):
        return getattr(rows, reduce)(0, correction=correction)
    return getattr(rows, {"max": "amax", "min": "amin"}.get(reduce, reduce))(0)


def reduced(op, given, params, x):
    groups = members(given, params)
    return torch.stack([pooled(x[rows], **params) for rows in groups]) if groups else x[:0]


def normalised(op, given, params, x):
    out = x * 0 - (math.inf if "log" in op else 0)
    for rows in members(given, params):
        out[rows] = getattr(x[rows], op.removeprefix("segment_"))(0)
    return out


def largest(op, given, params, x):
    groups, k = members(given, params), params["k"]
    out = x.sum() * 0 + torch.full((len(groups), k), -math.inf, dtype=x.dtype)
    for number, rows in enumerate(groups):
        out[number, : len(rows)] = x[rows].topk(min(k, len(rows))).values
    return out


def typed_product(op, given, params, x, weight):
    out = (x @ weight[0]) * 0
    for number, rows in enumerate(members(given, params)):
        out[rows] = x[rows] @ weight[number]
    return out


def sparse_product(op, given, params, values, x):
    matrix = torch.sparse_coo_tensor(given["indices"], values, given["shape"].tolist()).coalesce()
    rows, columns = matrix.indices()
    terms = matrix.values().reshape(-1, *[1] * (x.ndim - 1)) * x[columns]
    return torch.stack([pooled(terms[rows == row], **params) for row in range(len(matrix))])


PEERS = {
    "segment_reduce": reduced,
    "segment_softmax": normalised,
    "segment_log_softmax": normalised,
    "segment_topk": largest,
    "segment_matmul": typed_product,
    "sparse_matmul": sparse_product,
    "sampled_matmul": lambda op, given, params, a, b: (a @ b)[tuple(given["indices"])],
}


@pytest.mark.parametrize("op", PEERS)
def test_the_reference_agrees_with_pytorch(op):
    for seed in range(150 if op == "segment_reduce" else 40):
        sample = SAMPLERS[op].sample(seed)
        floats = {n: torch.tensor(a) for n, a in sample.tensors.items() if a.dtype.kind == "f"}
        grad_out = floats.pop("grad_out")
        out = PEERS[op](
            op, sample.tensors, sample.params, **{n: t.requires_grad_() for n, t in floats.items()}
        )
        out.backward(grad_out)
        found = sample.run("numpy")
        for name, tensor in (
            {f"grad_{n}": t.grad for n, t in floats.items()} | {"out": out}
        ).items():
            label = f"{name} of {op} {sample.params}, seed {seed}"
            np.testing.assert_allclose(found[name], tensor.detach(), 1e-10, 1e-12, err_msg=label)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64"])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_winning_rows_are_numpys(name, dtype):
    for seed in range(40):
        sample = SAMPLERS[f"segment_{name}"].sample(seed, dtype, wild=True)
        x, found = sample.tensors["x"], sample.run("numpy")["out"]
        for rows, winners in zip(members(sample.tensors, sample.params), found, strict=True):
            expected = rows[getattr(x[rows], name)(0)] if len(rows) else -1
            np.testing.assert_array_equal(winners, expected)


def test_a_sparse_product_is_scipys():
    rng = np.random.default_rng(0)
    matrix, x = scipy.sparse.random_array((300, 200), density=0.05, rng=rng), rng.random((200, 9))
    body = {
        "indices": np.stack(matrix.coords),
        "values": matrix.data,
        "shape": matrix.shape,
        "x": x,
    }
    np.testing.assert_allclose(run("sparse_matmul", body)["out"], matrix @ x, rtol=1e-13)


ROWS = {"x": np.ones((3, 2), np.float32)}
SPARSE = {"indices": [[0, 1], [1, 2]], "values": [1.0, 2.0], "shape": [2, 3], "x": np.ones(3)}
WEIGHT = {**ROWS, "weight": np.ones((2, 2, 4), np.float32)}
FACTORS = {"a": np.ones((2, 3)), "b": np.ones((3, 4))}


@pytest.mark.parametrize(
    ("op", "body", "params", "field", "words"),
    [
        ("segment_softmax", {**ROWS, "segment_ids": [0] * 3, "offsets": [0, 3]}, {}, "offsets", "both"),
        ("segment_softmax", {**ROWS, "offsets": [1, 3]}, {}, "offsets", "offsets[0] is 1"),
        ("segment_argmax", {**ROWS, "offsets": [0, 2, 1, 3]}, {}, "offsets", "offsets[2] is 1"),
        ("segment_reduce", {**ROWS, "offsets": [0, 2]}, {}, "offsets", "rows of x, 3"),
        ("segment_reduce", {**ROWS, "offsets": np.uint64([0, 2**63, 3])}, {}, "offsets", "[2] is 3"),
        ("segment_reduce", {**ROWS, "offsets": [[0, 3]]}, {}, "offsets", "shape (1, 2)"),
        ("segment_reduce", {**ROWS, "offsets": np.int64([])}, {}, "offsets", "shape (0,)"),
        ("segment_reduce", {**ROWS, "offsets": [0, 3]}, {"num_segments": 2}, "num_segments", "1 seg"),
        ("segment_reduce", {**ROWS, "offsets": [0, 3]}, {"ignore_index": 0}, "ignore_index", "offsets"),
        ("segment_reduce", {**ROWS, "segment_ids": [-1, -2, 0]}, {"ignore_index": -1}, "segment_ids", "[1] is -2"),
        ("segment_reduce", {**ROWS, "segment_ids": [9, 2, 0]}, {"ignore_index": 9, "num_segments": 2}, "segment_ids", "[1] is 2"),
        ("segment_reduce", {**ROWS, "segment_ids": np.uint64([2**64 - 1, 0, 0])}, {"ignore_index": 0}, "segment_ids", "more than any"),
        ("segment_softmax", {**ROWS, "segment_ids": [*"abc"]}, {"ignore_index": 0}, "ignore_index", "strings"),
        ("segment_argmin", {**ROWS, "segment_ids": [*"abc"]}, {}, "segment_ids", "compact=true"),
        ("segment_reduce", {"x": [1], "segment_ids": [0]}, {"reduce": "std"}, "x", "needs floats"),
        ("segment_topk", {**ROWS, "segment_ids": [0] * 3}, {"k": 1}, "x", "1-D"),
        ("segment_matmul", {**WEIGHT, "segment_ids": [0, 2, 1]}, {}, "segment_ids", "in weight is 2"),
        ("segment_matmul", {**WEIGHT, "segment_ids": [0, -1, 1]}, {}, "segment_ids", "[1] is -1"),
        ("segment_matmul", {**WEIGHT, "offsets": [0, 3]}, {}, "offsets", "2 matrices"),
        ("segment_matmul", {**WEIGHT, "x": np.ones((3, 5), "f"), "offsets": [0, 1, 3]}, {}, "weight", "(segments, 5,"),
        ("sparse_matmul", {**SPARSE, "indices": [[0, 2], [1, 2]]}, {}, "indices", "indices[0, 1] is 2"),
        ("sparse_matmul", {**SPARSE, "indices": [[0, 1], [-1, 2]]}, {}, "indices", "indices[1, 0] is -1"),
        ("sparse_matmul", {**SPARSE, "indices": [0, 1]}, {}, "indices", "(2, entries)"),
        ("sparse_matmul", {**SPARSE, "shape": [2, 4]}, {}, "x", "4 rows"),
        ("sparse_matmul", {**SPARSE, "shape": [-2, 3]}, {}, "shape", "negative"),
        ("sparse_matmul", {**SPARSE, "values": [1.0]}, {}, "values", "2 entries"),
        ("sampled_matmul", {**FACTORS, "indices": [[0], [4]]}, {}, "indices", "has size 4"),
        ("sampled_matmul", {**FACTORS, "indices": [[-1], [0]]}, {}, "indices", "is -1"),
        ("sampled_matmul", {**FACTORS, "b": np.ones((4, 3)), "indices": [[0], [0]]}, {}, "b", "3 rows"),
    ],
)  # fmt: skip
def test_a_refusal_names_its_cause(op, body, params, field, words):
    with pytest.raises(Problem) as refusal:
        run(op, body, **params)
    assert refusal.value.field == field and words in str(refusal.value)

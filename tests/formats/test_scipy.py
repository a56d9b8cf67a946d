import io

import numpy as np
import pytest
import scipy.sparse as sp

from app.errors import Problem
from app.formats import reply
from app.formats.common import Selection
from app.formats.reply import Format, FormatPreference
from app.memory import Memory
from app.tensors import TensorSpec
from tests.formats.files import ANY_NAMES, assert_same, members_of, refused, sparse_file, unpack
from tests.support.server import npz

DENSE = np.float32([[1, 0, 2, 0, 0, 9], [0, 0, 0, 0, 0, 0], [0, 3, 4, 0, 5, 0], [6, 0, 0, 0, 0, 7]])
LAYOUTS = ("csr", "csc", "coo", "bsr", "dia")


def tensors_of(matrix):
    coo = matrix.tocoo()
    indices = np.array(coo.coords, np.int64)
    return {"indices": indices, "values": coo.data, "shape": np.int64(coo.shape)}


def altered(layout, **changes):
    members = members_of(sparse_file(sp.coo_array(DENSE).asformat(layout))) | changes
    return npz(**{name: member for name, member in members.items() if member is not None})


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, kind, compressed):
    for dense in (DENSE, DENSE.T.astype(np.int16), DENSE * 0, DENSE[:0]):
        matrix = getattr(sp, f"{layout}_{kind}")(dense)
        unpacked = unpack(sparse_file(matrix, compressed))
        assert unpacked.format is Format.SCIPY
        assert_same(unpacked.tensors, tensors_of(matrix))


@pytest.mark.parametrize(
    "matrix",
    [
        sp.coo_array(DENSE[0]),
        sp.csr_array(DENSE[0]),
        sp.coo_array(DENSE.reshape(2, 2, 6)),
        sp.coo_array(([1.0, 0, 3], ([2, 0, 2], [1, 1, 1]))),
        sp.csr_array(([1.0, 0, 3], [2, 0, 2], [0, 3, 3]), (2, 3)),
        sp.bsr_array(DENSE, blocksize=(2, 3)),
        sp.dia_array((np.arange(21.0).reshape(3, 7), [2, -1, 40]), (4, 5)),
        sp.dia_array((np.ones((2, 2)), [0, -2]), (4, 5)),
        sp.coo_array(([1.0], ([2**40], [5])), (2**50, 2**50)),
        sp.csr_array(([1.0], [2**40], [0, 1]), (1, 2**50)),
    ],
    ids=lambda matrix: f"{matrix.format}{matrix.shape}",
)
def test_ranks_duplicates_stored_zeros_and_vast_shapes(matrix):
    assert_same(unpack(sparse_file(matrix)).tensors, tensors_of(matrix))


def test_a_vast_diagonal_matrix_costs_only_its_entries():
    body = sparse_file(sp.dia_array((np.ones((1, 2)), [-(2**40)]), (2**50, 2**50)))
    assert unpack(body, memory=1 << 12).tensors["indices"].tolist() == [[2**40, 2**40 + 1], [0, 1]]


def test_added_members_and_columns():
    body = altered("csr", grad_out=np.float32(1))
    assert set(unpack(body).tensors) == {"indices", "values", "shape", "grad_out"}
    renamed = ANY_NAMES._replace(columns={"out": "values", "g": "grad_out"})
    assert_same(unpack(body, renamed).tensors, {"out": DENSE[DENSE > 0], "g": np.float32(1)})


def test_an_op_that_is_not_sparse():
    dense_op = Selection(("x",), ("x",))
    refused(altered("csr"), "unknown_tensor", "SciPy", "it takes x", selection=dense_op)


@pytest.mark.parametrize(
    ("layout", "changes", "words"),
    [
        ("csr", {"indptr": [0, 3, 2, 6, 8]}, "falls from 3 to 2 at indptr[2]"),
        ("csr", {"indptr": [1, 3, 3, 6, 8]}, "begins with 1"),
        ("csr", {"indptr": [0, 3, 3, 6, 10**12]}, "data has 8 entries"),
        ("csr", {"indptr": [0.0, 3, 3, 6, 8]}, "must hold integers"),
        ("csr", {"indptr": None}, "no member indptr"),
        ("csr", {"shape": [10**12, 6]}, "indptr has 5 entries"),
        ("csr", {"shape": [4, 5]}, "indices[2] is 5"),
        ("csr", {"indices": [0]}, "indices has 1 entries"),
        ("csc", {"shape": [24]}, "csc cannot have the shape"),
        ("coo", {"shape": [-4, 6]}, "coo cannot have the shape"),
        ("coo", {"row": [-1] * 8}, "row[0] is -1"),
        ("coo", {"coords": np.zeros((10**12, 0), int)}, "1000000000000 axes"),
        ("coo", {"data": DENSE}, "must be 1-D"),
        ("bsr", {"data": np.zeros((8, 3, 1))}, "do not tile"),
        ("bsr", {"data": np.zeros((8, 0, 1))}, "do not tile"),
        ("dia", {"offsets": [0]}, "1 offsets"),
    ],
)
def test_a_damaged_file(layout, changes, words):
    refused(altered(layout, **changes), "damaged_body", words)


def test_an_unknown_layout():
    refused(altered("csr", format="lil"), "unsupported_format", "'lil'", "csr")


@pytest.mark.parametrize("layout", ["csr", "bsr", "dia"])
def test_indices_count_as_memory_before_they_are_made(layout):
    body = sparse_file(sp.coo_array(np.ones((40, 40), bool)).asformat(layout), compressed=False)
    refused(body, "result_too_large", "indices", memory=20_000)


def rendered(results, inputs):
    return reply.render(Format.SCIPY, results, inputs, Memory(1 << 20))


@pytest.mark.parametrize("dense", [DENSE, DENSE[0], DENSE.reshape(2, 2, 6), DENSE * 0])
def test_scipy_opens_the_reply(dense):
    coo = tensors_of(sp.coo_array(dense))
    body = rendered({"out": coo["values"], "out_indices": coo["indices"].astype(np.uint8)}, coo)
    np.testing.assert_array_equal(sp.load_npz(io.BytesIO(body)).toarray(), dense, strict=True)
    assert_same(unpack(body).tensors, coo)


@pytest.mark.parametrize(
    ("changes", "shape", "words"),
    [
        ({"grad_values": np.ones(1)}, [2, 3], "outputs=out,out_indices"),
        ({"out": np.ones((1, 4))}, [2, 3, 4], "no dense dimensions"),
        ({"out": np.ones(1, np.float16)}, [2, 3], "dtype=float32"),
        ({"out_indices": np.zeros((2, 1))}, [2, 3], "to be integers"),
        ({}, None, "an input named shape"),
        ({}, [2, -3], "cannot hold the shape"),
        ({}, [2, 3, 4], r"shape \(3, 1\)"),
        ({}, [2, 2], r"out_indices\[1, 0\] is 2"),
    ],
)
def test_results_that_do_not_fit(changes, shape, words):
    results = {"out": np.ones(1), "out_indices": np.array([[1], [2]])} | changes
    with pytest.raises(Problem, match=words) as raised:
        rendered(results, {} if shape is None else {"shape": np.array(shape)})
    assert (raised.value.code, raised.value.field) == ("invalid_parameter", "format")


def test_the_reply_is_npz_unless_asked_and_a_misfit_shows_in_the_plan():
    results = {"out": TensorSpec.of(DENSE)}
    assert FormatPreference().choose(Format.SCIPY, results, shares_rows=False) is Format.NPZ
    with pytest.raises(Problem, match="the results are out:"):
        FormatPreference(Format.SCIPY).choose(Format.SCIPY, results, shares_rows=False)

"""Checks of a back end's use of memos."""

import numpy as np

from app.engine import Call, execute, plan
from app.kernels import Resources, open_backend
from app.kernels.interface import Scatter
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.graphs import attention

_RNG = np.random.default_rng(0)
_ROWS, _IDS = _RNG.standard_normal((40, 3), np.float32), _RNG.integers(0, 40, 40)
_OTHER_IDS = _RNG.integers(0, 40, 40, np.int32)
_POOLING = {"x": _ROWS, "segment_ids": _OTHER_IDS}
_EDGES = {"source": _IDS - 20, "scores": _ROWS, "target": _OTHER_IDS}
_ENTRIES = {"indices": np.stack([_IDS % 5, _RNG.permutation(40)]), "values": _ROWS[:, 0]}

# Calls that must sort their indices.
SORTING = {
    "pooling": ("segment_reduce", _POOLING, {"reduce": "max"}),
    "a group-by": ("segment_reduce", _POOLING, {"compact": True}),
    "segment softmax": ("segment_softmax", _POOLING, {}),
    "sparse softmax": ("sparse_softmax", _ENTRIES | {"shape": np.array([5, 40])}, {}),
    "the gradient of gather": ("gather", {"x": _ROWS, "index": _IDS - 20}, {}),
    "message passing": (attention(), {"h": _ROWS, **_EDGES}, {}),
}


def check_that_only_the_first_call_sorts(name, device, sorts):
    """`sorts` is a mock around the device's sort."""
    op, tensors, params = SORTING[name]
    memos = Memos(1 << 20)
    backend = open_backend(device, Resources(Memory(1 << 30), memos=memos))
    inputs = {key: backend.upload(np.array(array)) for key, array in tensors.items()}
    indices = [key for key, array in inputs.items() if array.dtype.kind == "i"]
    inputs["grad_out"] = backend.upload(np.array(0.5, np.float32))

    def call():
        sorts.reset_mock()
        planned = plan(Call(op, params), {key: TensorSpec.of(a) for key, a in inputs.items()})
        results = execute(planned, inputs, backend, lambda _, s: np.empty(s.shape, s.dtype))
        return {key: value.tobytes() for key, value in results.items()}

    expected = call()
    for key in indices:
        memos.watch(key, inputs[key])
    assert call() == expected and sorts.called
    assert call() == expected and not sorts.called

    for key in indices:
        memos.forget(key)
    assert memos.used_bytes == 0
    changed = np.flip(tensors[indices[0]], -1).copy()
    with backend.session():
        backend.copy(backend.upload(changed), inputs[indices[0]])
    expected_now = call()
    for key in indices:
        memos.watch(key, inputs[key])
    assert call() == expected_now != expected


def check_that_gradients_leave_the_values_unread(reduce, width, device, unreadable):
    """`unreadable` makes an array of a shape whose use would fail."""
    backend = open_backend(device, Resources(Memory(1 << 30)))
    with backend.session():
        index = backend.upload(np.array([2, 0, 2, 2]).reshape(1, 4, 1))
        grad_out = backend.upload(np.full((1, 3, width), 3, np.float32))
        grad_src = backend.empty((1, 4, width), grad_out.dtype)
        src = unreadable(backend, grad_src.shape)
        backend.scatter(Scatter(reduce, 3, index, src, None, grad_out=grad_out, grad_src=grad_src))
        assert backend.fetch(grad_src)[0, :, -1].tolist() == (
            [3, 3, 3, 3] if reduce == "sum" else [1, 3, 1, 1]
        )

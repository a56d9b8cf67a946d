"""A call that comes again is replayed, and gives the very bits that it gives when worked out."""

from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, execute, execution, plan
from app.errors import Problem
from app.kernels import Resources, open_backend
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.compute import run
from tests.support.gpu import GPU, afresh
from tests.support.layers import layer_inputs, layers


class Worker:
    """Its residents stay on the GPU. Other inputs, and the results, cross the bus."""

    def __init__(self):
        self.memos, self.residents, self.replayed = Memos(1 << 30), {}, []

    def backend(self):
        return open_backend(GPU, Resources(Memory(1 << 30), memos=self.memos))

    def put(self, **tensors):
        for name, array in tensors.items():
            self.residents[name] = self.backend().upload(array), array
            self.memos.forget(name)
            self.memos.watch(name, self.residents[name][0])

    def check(self, op, sent, **params):
        there, copies = ({n: pair[k] for n, pair in self.residents.items()} for k in (0, 1))
        bound = (
            params if isinstance(op, str) else op.bind("", {n: str(v) for n, v in params.items()})
        )
        planned = plan(Call(op, bound), {n: TensorSpec.of(x) for n, x in (sent | there).items()})
        with patch.object(execution, "_compute", wraps=execution._compute) as computed:
            found = execute(
                planned, sent | there, self.backend(), lambda _, s: np.empty(s.shape, s.dtype)
            )
        self.replayed.append(not computed.called)
        with afresh():
            expected = run(op, sent | copies, GPU, **params)
        assert list(found) == list(expected)
        for name, value in expected.items():
            assert found[name].tobytes() == value.tobytes(), name


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", ["transformer", "edgeconv"])
def test_a_layer_with_new_values_each_time(name):
    worker, (program, shapes) = Worker(), layers()[name]
    for seed in range(5):
        tensors = layer_inputs(shapes, nodes=12, edges=40, seed=seed)
        indices = {key: tensors.pop(key) for key in "st"}
        if seed == 0:
            worker.put(**indices)
        worker.check(program, tensors, nodes=12)
    assert worker.replayed == [False, False, True, True, True]


def test_the_same_addresses_become_a_graph_that_reads_the_new_values(emulated):
    import cupy

    from app.kernels.cuda import recording

    worker = Worker()
    worker.put(segment_ids=np.arange(300)[::-1] % 7)
    with patch.object(recording, "_captured", wraps=recording._captured) as captures:
        for seed in range(30):
            worker.check("segment_softmax", {"x": normal(seed, 300)})
    assert captures.called and all(worker.replayed[2:])
    assert not emulated or any(each.startswith("graph") for each in cupy.cuda.state.log)


def test_nothing_stale_is_replayed():
    worker, x = Worker(), {"x": normal(0, 6, 2)}

    def thrice(op, sent, **params):
        for _ in range(3):
            worker.check(op, sent, **params)
        return worker.replayed[-3:]

    worker.put(segment_ids=np.array([2, 0, 0, 1, 2, 2]))
    assert thrice("segment_reduce", x) == [False, False, True]
    worker.put(segment_ids=np.array([4, 4, 0, 1, 1, 3]))
    assert thrice("segment_reduce", x) == [False, False, True]
    worker.memos.shrink(0)
    assert thrice("segment_reduce", x) == [False, False, True]
    assert thrice("segment_reduce", {"x": normal(0, 6, 3)}) == [False, False, True]
    assert thrice("segment_reduce", x, num_segments=9) == [False, False, True]
    worker.put(segment_ids=np.array([4, 4, 0, 1, 1, 9]))
    with pytest.raises(Problem, match="num_segments is 9"):
        worker.check("segment_reduce", x, num_segments=9)

    worker = Worker()
    for slope in (0.5, 0.25, 0.0, -0.0):
        assert thrice("leaky_relu", x, slope=slope) == [False, False, True]
    # An index that comes with the call is checked each time.
    assert not any(thrice("gather", x | {"index": np.array([1, 5])}))


def test_inputs_that_were_one_tensor_may_be_two():
    worker = Worker()
    worker.put(a=normal(0, 5))
    worker.residents["b"] = worker.residents["a"]
    for _ in range(3):
        worker.check("multiply", {})
    worker.put(b=normal(1, 5))
    worker.check("multiply", {})
    assert worker.replayed == [False, False, True, False]

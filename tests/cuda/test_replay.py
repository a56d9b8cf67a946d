"""A call that comes again is replayed, and gives the very bits that it gives when worked out."""

import json
from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, Program, execute, execution, plan
from app.errors import Problem
from app.kernels import Resources, open_backend
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.compute import run
from tests.support.gpu import GPU, afresh
from tests.support.graphs import graph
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
    assert thrice("leaky_relu", x, slope=0.5) == [False, False, True]
    for slope in (0.25, 0.0, -0.0):
        assert all(thrice("leaky_relu", x, slope=slope))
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


@pytest.mark.parametrize("dtype", ["U1", "M8[s]", "int32"])
def test_other_labels_of_the_same_shape_are_another_call(dtype):
    worker, earlier = Worker(), []
    for ids in ([7, 3, 3, 7, 5], [3, 3, 5, 5, 7]):
        # The first ones stay, and so does all that was derived from them.
        worker.put(segment_ids=np.array(ids).astype(dtype))
        earlier.append(worker.residents["segment_ids"][0])
        worker.memos.watch(ids[0], earlier[-1])
        worker.memos.forget("segment_ids")
        for seed in range(3):
            worker.check("segment_reduce", {"x": normal(seed, 5, 2)}, compact=True)
        assert worker.replayed[-3:] == [False, False, True]


def test_a_training_step_is_replayed_though_its_seed_rate_and_counter_change():
    program = graph(
        "x ids count", {"out": "pooled", "next": "counted"},
        dropped=("dropout", "x", {"p": 0.5, "seed": "$seed"}),
        fast=("multiply", "dropped", "$rate"),
        pooled=("segment_reduce", "fast", "ids"), counted=("add", "count", 1),
    )  # fmt: skip
    worker = Worker()
    worker.put(ids=np.arange(40) % 3, x=normal(0, 40, 3).astype(np.float64))
    for t in range(12):
        worker.put(count=np.array([t, t]))
        worker.check(program, {}, seed=t, rate=0.9**t)
    assert all(worker.replayed[2:])


def test_a_recording_keeps_the_arrays_that_a_program_holds():
    pytest.importorskip("orjson")
    source = json.loads(graph("a b", "y", y=("multiply", "a", "b")).text)
    worker, program = Worker(), Program(json.dumps(source | {"defaults": {"b": [1.0, 2.0, 3.0]}}))
    for seed in range(4):
        worker.check(program, {"a": normal(seed, 3).astype(np.float64)})
    assert worker.replayed == [False, False, True, True]


def test_a_replay_leaves_the_results_of_earlier_ones_alone():
    backend = Worker().backend()
    planned = plan(Call("softmax", {}), {"x": TensorSpec.of(normal(0, 2, 9000))})

    def kept(seed):
        x = {"x": normal(seed, 2, 9000)}
        return execute(planned, x, backend, lambda _, s: backend.lasting(s.shape, s.dtype))["out"]

    for seed, result in enumerate([kept(seed) for seed in range(6)]):
        with afresh():
            assert backend.fetch(result).tobytes() == backend.fetch(kept(seed)).tobytes()


def test_a_call_whose_arena_does_not_fit_is_worked_out_the_next_time():
    from app.kernels.cuda.gpu import Gpu

    worker, x = Worker(), {"x": normal(0, 7, 11)}
    for _ in range(2):
        worker.check("tanh", x)
    with patch.object(Gpu, "replay", side_effect=MemoryError):
        with pytest.raises(Problem, match="too little free memory"):
            worker.check("tanh", x)
        worker.check("tanh", x)

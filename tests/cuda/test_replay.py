"""A call that comes again is replayed, and gives the very bits that it gives when worked out."""

import itertools
import json
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from app.engine import Call, Program, execute, execution, plan
from app.errors import Problem
from app.kernels import Resources, open_backend
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec
from tests.samples import SAMPLERS, samplers
from tests.support.compute import run
from tests.support.gpu import GPU, afresh
from tests.support.graphs import graph
from tests.support.layers import layer_inputs, layers


class Worker:
    """Its residents stay on the GPU. Other inputs, and the results, cross the bus."""

    def __init__(self):
        from app.kernels.cuda.backend import _repeats_on

        _repeats_on.cache_clear()
        self.memos, self.residents, self.replayed = Memos(1 << 30), {}, []

    def backend(self):
        return open_backend(GPU, Resources(Memory(1 << 30), memos=self.memos))

    def put(self, **tensors):
        for name, array in tensors.items():
            self.residents[name] = self.backend().upload(array), array
            self.memos.forget(name)
            if array.dtype.kind in "iuSUM":
                self.memos.watch(name, self.residents[name][0])

    def check(self, op, sent, **params):
        there, copies = ({n: pair[k] for n, pair in self.residents.items()} for k in (0, 1))
        bound = (
            params if isinstance(op, str) else op.bind("", {n: str(v) for n, v in params.items()})
        )
        planned = plan(Call(op, bound), {n: TensorSpec.of(x) for n, x in (sent | there).items()})
        placed = set()

        def place(name, spec):
            assert name not in placed, "it would take room in the reply twice"
            placed.add(name)
            return Memory(1 << 30).empty(spec.shape, spec.dtype)

        with patch.object(execution, "_compute", wraps=execution._compute) as computed:
            found = execute(planned, sent | there, self.backend(), place)
        self.replayed.append(not computed.called)
        try:
            with afresh():
                expected = run(op, sent | copies, GPU, **params)
        except Problem as problem:
            pytest.fail(f"an answer in place of an error: {problem}")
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


def test_an_index_that_comes_with_the_call_is_checked_at_the_end_of_each_replay():
    worker, x = Worker(), {"x": normal(0, 6, 2)}
    for index in ([1, 5], [2, 2], [0, -6], [3, 4]):
        worker.check("gather", x | {"index": np.array(index)})
    assert worker.replayed == [False, False, True, True]
    with pytest.raises(Problem, match=r"index\[1\] is 6"):
        worker.check("gather", x | {"index": np.array([1, 6])})


@pytest.mark.parametrize(
    "other", [[0, 0, 1, 4], [0, 2, 1, 2], [0, 0, 1, 1 << 40]], ids=["size", "order", "too large"]
)
def test_a_replay_gives_up_where_it_reads_back_something_else(other):
    worker, x = Worker(), {"x": normal(0, 4, 2)}
    for ids in ([0, 0, 1, 2], [0, 1, 1, 2], [0, 2, 2, 2]):
        worker.check("segment_reduce", x | {"segment_ids": np.array(ids)})
    with pytest.raises(Problem) if max(other) > 9 else nullcontext():
        worker.check("segment_reduce", x | {"segment_ids": np.array(other)})
    assert worker.replayed[:3] == [False, False, True] and not any(worker.replayed[3:])


def test_a_loss_with_new_labels_each_time():
    worker = Worker()
    for seed, labels in enumerate(([0, 1, 3], [3, 0, 2], [2, 3, 0], [0, 0, 3], [1, -100, 2])):
        body = {"x": normal(seed, 3, 4), "labels": np.array(labels), "grad_out": normal(0, 3)}
        worker.check("cross_entropy", body)
    assert worker.replayed == [False, False, True, True, False]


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


def test_int32_edges_as_the_rows_of_one_resident():
    program = graph(
        "x edges", "y", s=("take", "edges", 0), t=("take", "edges", 1),
        sent=("take", "x", "s"), y=("segment_reduce", "sent", "t"),
    )  # fmt: skip
    worker = Worker()
    for edges in ([[0, 2, 1, 2], [2, 0, 1, 0]], [[1, 1, 0, 2], [0, 2, 2, 1]]):
        worker.put(edges=np.int32(edges))
        for seed in range(3):
            worker.check(program, {"x": normal(seed, 3, 8)})
        assert worker.replayed[-3:] == [False, False, True]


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


@pytest.mark.parametrize("resident", [False, True])
def test_any_op_after_its_inputs_are_shuffled(resident, seeds):
    """Indices and offsets too, so that some calls turn bad, or get results of other sizes."""
    rng, replays = np.random.default_rng(0), 0
    for (op, dtype), seed in itertools.product(samplers("float32"), seeds(1, 6)):
        worker, sample = Worker(), SAMPLERS[op].sample(seed, dtype, wild=True)
        tensors = {name: np.array(x, order="C") for name, x in sample.tensors.items()}
        for changes in ("", "", "", "f", "fbiuUM"):
            for name, x in tensors.items():
                if x.dtype.kind in changes:
                    tensors[name] = rng.permutation(x.ravel()).reshape(x.shape)
                if resident and worker.residents.get(name, (None, None))[1] is not tensors[name]:
                    worker.put(**{name: tensors[name]})
            try:
                worker.check(op, {} if resident else tensors, **sample.params)
            except Problem:
                with pytest.raises(Problem):
                    run(op, tensors, "numpy", **sample.params)
        replays += sum(worker.replayed)
    assert replays > 2 * len(samplers("float32"))

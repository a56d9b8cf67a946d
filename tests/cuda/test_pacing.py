"""A long call queues little ahead, and other calls can run between its parts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.engine import Call, execute, plan
from app.kernels import Resources, bind_thread, open_backend
from app.kernels.interface import Cancelled, Signal
from app.kernels.memos import Memos
from app.memory import Memory
from app.tensors import TensorSpec
from tests.support.gpu import GPU
from tests.support.graphs import graph
from tests.support.layers import layer_inputs, layers


def compute(program, tensors, resources, **variables):
    call = Call(program, program.bind("", {name: str(x) for name, x in variables.items()}))
    planned = plan(call, {name: TensorSpec.of(x) for name, x in tensors.items()})
    backend = open_backend(GPU, resources)
    return execute(planned, tensors, backend, lambda _, spec: np.empty(spec.shape, spec.dtype))


def giving_way(pause, memos):
    resources = Resources(Memory(1 << 30), memos=memos, pause=pause)
    resources.signals[Signal.GIVE_WAY] = True
    return resources


def test_the_same_call_on_other_values_runs_at_every_pause(monkeypatch):
    """They share the indices, the memos, the recording and the pinned buffers, but no thread."""
    from app.kernels.cuda import gpu

    monkeypatch.setattr(gpu, "LAUNCH_BYTES", gpu.PART_BYTES)
    (program, shapes), memos = layers()["gcn"], Memos(1 << 30)
    ours, theirs = (layer_inputs(shapes, nodes=9, edges=30, seed=seed) for seed in (0, 1))
    plain = Resources(Memory(1 << 30), memos=memos)
    theirs |= {name: ours[name] for name in "st"}
    expected = [compute(program, each, plain, nodes=9) for each in (ours, theirs)]
    for name in "st":
        ours[name] = theirs[name] = open_backend(GPU, plain).upload(ours[name])
        memos.watch(name, ours[name])
    found = []

    def pause():
        with ThreadPoolExecutor(1, initializer=bind_thread, initargs=(GPU,)) as thread:
            found.append((1, thread.submit(compute, program, theirs, plain, nodes=9).result()))

    for forgets in (True, False, False, False, True):
        memos.shrink(0 if forgets else 1 << 30)
        found.append((0, compute(program, ours, giving_way(pause, memos), nodes=9)))
    assert len(found) > 30
    for whose, results in found:
        assert all(results[name].tobytes() == x.tobytes() for name, x in expected[whose].items())
    memos.shrink(0)


def test_at_most_two_parts_are_ever_queued(emulated, monkeypatch):
    """The emulator runs only what is waited for, like a GPU that is far slower than the host."""
    if not emulated:
        pytest.skip("reads the emulator's log")
    from cupy.cuda import Stream, state

    from app.kernels.cuda import gpu

    part, queued = 8, []
    monkeypatch.setattr(gpu, "LAUNCH_BYTES", gpu.PART_BYTES // part)
    steps = {f"x{n + 1}": ("softmax", f"x{n}") for n in range(4 * part)}
    program, x = graph("x0", f"x{4 * part}", **steps), {"x0": np.float32([1, 2])}
    compute(program, x, Resources(Memory(1 << 30)))
    resources = giving_way(lambda: queued.append(Stream.null.launches_ahead()), Memos())
    compute(program, x, resources)
    assert len(queued) >= 3 and not any(queued), "a pause leaves nothing of this call queued"
    resources.signals[Signal.GIVE_WAY] = False
    monkeypatch.setattr(Resources, "stop_if_cancelled", lambda _: resources.pause())
    # Replayed, and then as graphs.
    for _ in range(6):
        state.log.clear()
        compute(program, x, resources)
    assert sum(each.startswith("graph") for each in state.log) == 4
    assert part <= max(queued) <= 2 * part


def test_a_cancel_in_the_middle_of_a_transfer_leaves_a_resident_whole(monkeypatch):
    from app.kernels.cuda import gpu, pacing

    for module in (gpu, pacing):
        monkeypatch.setattr(module, "PART_BYTES", 64 * gpu.BUS_FACTOR)
    values, pauses = np.arange(100.0), []

    def pause():
        pauses.append(None)
        resources.signals[Signal.CANCEL] = len(pauses) == 3

    backend = open_backend(GPU, resources := giving_way(pause, Memos()))
    resident = backend.upload(values)
    with pytest.raises(Cancelled), backend.session():
        backend.fetch(resident)
    resources.signals[Signal.CANCEL] = False
    np.testing.assert_array_equal(backend.fetch(resident), values)

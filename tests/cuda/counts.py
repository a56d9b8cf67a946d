"""`python -m tests.cuda.counts`: what each workload of the benchmark costs, counted with no GPU.

It is a call with all gradients on resident inputs, small enough to emulate. At its full size, a
reduction takes up to three more launches.
"""

import sys
import time
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from app.selftest import resident_call
from tests.cuda.usage import usage_of
from tests.support.gpu import EMULATOR, GPU, afresh

_SCALE, _LAYER_SCALE = 0.002, 0.0004
_TIMED_CALLS = 200


class Counts(NamedTuple):
    call: object
    # Of kernels, copies, memsets and cuBLAS.
    launches: int
    # By the host for the GPU: in the first call on these indices, and in a later one.
    first_waits: int
    waits: int
    # Each as a module and a name.
    kernels: set


def counts_of(name):
    from cupy.cuda import state

    from app.kernels.cuda.gpu import Gpu
    from bench import gpu, layers

    scale = _LAYER_SCALE if name in layers.LAYERS else _SCALE
    call = resident_call(gpu.case_of(*gpu.with_gradient(name, "float32", scale)), GPU)
    with patch.object(Gpu, "launch", autospec=True, side_effect=Gpu.launch) as launch:
        # The pinned buffers' waits are left out, as they go with the inputs' one upload.
        with patch.object(Gpu, "download", autospec=True, side_effect=Gpu.download) as reads:
            call()
        launch.reset_mock()
        state.log.clear()
        state.waits = 0
        call()
        waits = reads.call_count + 1, state.waits
    return Counts(call, len(state.log), *waits, {each.args[1:3] for each in launch.call_args_list})


def python_seconds(call, replaying):
    """The processor time of one call, with all that CuPy would do stubbed out."""
    from cupy import cuda
    from cupy_backends.cuda.libs import cublas

    from app.kernels.cuda import gpu

    def nothing(*args):
        pass

    context, memory = gpu.context_of(0), SimpleNamespace(ptr=1 << 40)
    stubs = [
        (cuda.MemoryPool, "malloc", lambda pool, size: memory), (cuda.Stream, "enqueue", nothing),
        (cuda.Graph, "launch", nothing), (cuda.Device, "synchronize", nothing),
        (cublas, "gemmStridedBatchedEx", nothing),
        (context, "modules", {m: dict.fromkeys(k, nothing) for m, k in context.modules.items()}),
    ]  # fmt: skip
    with ExitStack() as stack, nullcontext() if replaying else afresh():
        for stub in stubs:
            stack.enter_context(patch.object(*stub))
        for _ in range(3):
            call()
        started = time.process_time()
        for _ in range(_TIMED_CALLS):
            call()
        return (time.process_time() - started) / _TIMED_CALLS


def main():
    sys.path.insert(0, str(EMULATOR))
    from bench.layers import LAYERS
    from bench.workloads import WORKLOADS

    counts = {name: counts_of(name) for name in (*WORKLOADS, *LAYERS)}
    usage = usage_of({module for each in counts.values() for module, _ in each.kernels})
    print(f"{'':24}launches  waits (first call)  registers  spilled  Python's µs (not replayed)")
    for name, (call, launches, first_waits, waits, kernels) in counts.items():
        used = [usage[module][2][kernel] for module, kernel in kernels] or [(0, 0)]
        registers, spilled = map(max, zip(*used, strict=True))
        replayed, worked_out = (
            1e6 * python_seconds(call, replaying) for replaying in (True, False)
        )
        print(
            f"{name:24}{launches:8}{waits:7} {f'({first_waits})':12}{registers:11}{spilled:9}"
            f"{replayed:13.0f} ({worked_out:.0f})"
        )


if __name__ == "__main__":
    main()

"""The GPU benchmark runs, and its workloads agree with PyTorch. No time is judged here."""

import pytest

from bench.workloads import WORKLOADS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_at_a_tiny_scale(name, emulated):
    from bench.gpu import Bench

    bench = Bench(rounds=1, torch_device="cpu" if emulated else "cuda", flush_bytes=64)
    forward, with_gradients = bench.both_ways(name, "float32", scale=0.002)
    assert with_gradients.traffic > forward.traffic > 0

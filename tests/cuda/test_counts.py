"""Bounds on what the benchmark's workloads cost. `python -m tests.cuda.counts` prints it."""

import re
from functools import cache

import pytest

from app.kernels.maps import LOAD, Map, Term
from tests.cuda import counts
from tests.cuda.usage import usage_of

MOST_LAUNCHES = {
    "softmax-rows": 1, "log-softmax-vocab": 3, "softmax-channels": 1, "sparse-rows": 4,
    "sparse-columns": 4, "sparse-hybrid": 5, "gather-elements": 4, "gather-rows": 5,
    "scatter-mean-elements": 5, "scatter-sum-rows": 6, "scatter-max-rows": 6, "segment-sum": 5,
    "segment-mean": 5, "segment-max": 5, "segment-softmax": 4, "tensordot": 7,
    "gcn": 8, "sage": 16, "sage-max": 14, "gat": 21, "gatv2": 18, "transformer": 25, "gine": 10,
    "edgeconv": 27,
}  # fmt: skip

counts_of = cache(counts.counts_of)


@pytest.fixture(autouse=True)
def in_the_emulator(emulated):
    if not emulated:
        pytest.skip("the emulator counts")


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_few_launches_and_no_wait_but_the_last(name):
    assert 0 < counts_of(name).launches <= MOST_LAUNCHES[name]
    assert counts_of(name).waits == 1


def test_generated_kernels_load_128_bits_and_spill_nothing(thorough):
    from app.kernels.cuda.maps import module_of

    kernels = set().union(
        *(counts_of(name).kernels for name in ("gat", "edgeconv")[: 1 + thorough])
    )
    wide = {module for module, _ in kernels if "load_pack<4" in (module.text or "")}
    terms = Term(LOAD, "float32", varies=(True,)), Term("exp", "float32", (0,))
    assert len(wide) > 3
    for module, (_, ptx, used) in usage_of({*wide, module_of(Map(1, terms, (1,)), 4)}).items():
        assert re.search(r"ld\.global\S*\.(v4\.[fbu]32|v2\.[bu]64)", ptx), module.text
        assert not re.search(r"\b(atom|red)\.", ptx)
        assert all(registers <= 128 and not spilled for registers, spilled in used.values()), used

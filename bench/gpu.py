"""`make bench-gpu`: the workloads beside their peers on one GPU. docs/gpu.md gives the method."""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from app.engine import Call, Program, execute, plan
from app.kernels import Resources, open_backend, rest
from app.kernels.cuda.library import cupy
from app.kernels.memos import Memos
from app.memory import Memory
from app.selftest import Case, resident_call
from app.tensors import TensorSpec, dtype_named, is_float
from bench import layers, peer
from bench.workloads import WORKLOADS, Maker, Workload, build
from tests.support import ROOT
from tests.support.graphs import graph

# Seconds by side, and shares of a limit.
Row = dict[str, float]

GPU = "cuda:0"
# A dtype and a scale.
VARIANTS = {"float32": ("float32", 1), "bfloat16": ("bfloat16", 1), "large": ("float32", 16)}
PARTS = ("ops", "layers", "step", "limits")
_PEERS = ("eager", "compiled", "JAX", "CSR")
# No workload starts later than this into its part, so that the part ends within 10 minutes.
_PART_SECONDS = 8 * 60
# Several times any GPU's second-level cache.
_FLUSH_BYTES = 1 << 28
# After these, a call is replayed as CUDA graphs.
_WARM_UP, _STEPS = 6, 100
_ANY_BYTES = 1 << 40


def case_of(workload: Workload, grad_out: np.ndarray | None) -> Case:
    op, params = workload.op, workload.params
    if not isinstance(op, str):
        params = op.bind("the program", {name: str(value) for name, value in params.items()})
    gradient = {} if grad_out is None else {"grad_out": grad_out}
    return Case("", Call(op, params), workload.tensors | gradient)


def _coarse(x: np.ndarray) -> np.ndarray:
    """With so few digits that a product of matrices is exact, whatever the order of its sums.

    Or two libraries would land on different sides of some ReLU's corner, or pick different maxima.
    """
    if not is_float(x.dtype):
        return x
    wide = x.astype(np.float32)
    step = np.float32(2.0 ** np.round(np.log2(wide.ravel()[:1000].std())) / 8)
    return ((np.floor(wide / step) + 0.5) * step).astype(x.dtype)


def with_gradient(name: str, dtype: str, scale: float) -> tuple[Workload, np.ndarray]:
    """A single op or a layer, and a `grad_out` for it."""
    if name in layers.LAYERS:
        workload, grad_out = layers.build(name, scale, dtype=dtype)
        workload.tensors = {key: _coarse(x) for key, x in workload.tensors.items()}
        return workload, grad_out
    workload = build(name, make := Maker(scale, 3, np.random.default_rng(0)), dtype)
    shape = resident_call(case_of(workload, None), GPU)()["out"].shape
    return workload, make.normal(*shape).astype(dtype_named(dtype), copy=False)


@dataclasses.dataclass
class Bench:
    rounds: int
    torch_device: str = "cuda"
    has_jax: bool = True
    flush_bytes: int = _FLUSH_BYTES

    def __post_init__(self) -> None:
        self._backend = open_backend(GPU, Resources(Memory(_ANY_BYTES)))
        self._flush = self._backend.empty((self.flush_bytes,), np.dtype(np.uint8))

    def _seconds(self, call: Callable[[], object]) -> float:
        """From a cold cache and an idle GPU, until it is idle again. So Python's time counts."""
        self._backend.zero(self._flush)
        (device := cupy.cuda.Device(0)).synchronize()
        started = time.perf_counter()
        call()
        device.synchronize()
        return time.perf_counter() - started

    def _race(self, sides: dict[str, Callable[[], object]]) -> Row:
        for call in sides.values():
            for _ in range(_WARM_UP):
                call()
        turns = [[self._seconds(call) for call in sides.values()] for _ in range(self.rounds)]
        return dict(zip(sides, map(min, zip(*turns, strict=True)), strict=True))

    def checked(
        self, workload: Workload, grad_out: np.ndarray | None, dtype: str, gradients: bool = True
    ) -> Any:
        """Our call, once its results have agreed with PyTorch's."""
        ours = resident_call(case_of(workload, grad_out), GPU)
        results = {name: self._backend.fetch(array) for name, array in ours().items()}
        peer.check(workload, results, grad_out if gradients else None, dtype, self.torch_device)
        return ours

    def against_peers(self, name: str, dtype: str, scale: float) -> Row:
        workload, grad_out = with_gradient(name, dtype, scale)
        workload.jax = workload.jax if self.has_jax else None
        by_csr, workload.csr = workload.csr, None
        # Its maximum is of rounded rows, which tie where those of the float32 reference do not.
        gradients = (name, dtype) != ("edgeconv", "bfloat16")
        sides = {"ours": self.checked(workload, grad_out, dtype, gradients)}
        sides["ours, new index"] = resident_call(case_of(workload, grad_out), GPU, memo_bytes=0)
        peers = peer.contenders(workload, grad_out, dtype, self._seconds, self.torch_device)
        if by_csr:
            csr = peer.prepare(workload, by_csr, grad_out, dtype, self.torch_device)
            try:
                csr()
                peers["CSR"] = csr
            except RuntimeError as error:
                # On a GPU it has no maximum, and not all of it takes half types.
                print(f"{name:24}has no CSR peer: {str(error)[:100]}")
        return self._race(sides | peers)

    def limit(self, name: str, dtype: str, scale: float) -> Row:
        """Beside a copy of as many bytes as it moves, or beside cuBLAS as PyTorch calls it."""
        workload = LIMITS[name](Maker(scale, 3, np.random.default_rng(0)))
        tensors = workload.tensors
        tensors.update({key: x.astype(dtype_named(dtype)) for key, x in tensors.items()})
        ours = self.checked(workload, None, dtype)
        if workload.op == "matmul":
            limit = peer.prepare(workload, workload.peers[0], None, dtype, self.torch_device)
        else:
            moved = sum(x.nbytes for x in (*tensors.values(), *ours().values()))
            ends = (self._backend.empty((moved // 2,), np.dtype(np.uint8)) for _ in range(2))
            limit = partial(self._backend.copy, *ends)
        return self._race({"ours": ours, "limit": limit})

    def step(self, dtype: str, scale: float, steps: int = _STEPS) -> Row:
        """The median. Each batch has a new size and comes from the host, and the loss goes back."""
        rng, small_step = np.random.default_rng(0), _small_step()
        eager = small_step.in_pytorch(self.torch_device, getattr(torch, dtype))
        sides = {"ours": _our_step(dtype), "eager": eager}
        times: dict[str, list[float]] = {name: [] for name in sides}
        for t in range(1, steps + 1):
            batch, losses = small_step.batch_of(rng, scale), []
            batches = {"ours": batch | {"x": batch["x"].astype(dtype_named(dtype))}, "eager": batch}
            for name, step in sides.items():
                started = time.perf_counter()
                losses.append(step(t, batches[name]))
                times[name].append(time.perf_counter() - started)
            if t <= _WARM_UP:
                np.testing.assert_allclose(*losses, rtol=1e-3 if dtype == "float32" else 0.1)
        return {name: statistics.median(each) for name, each in times.items()}

    def rates(self, nbytes: int = 1 << 28) -> Row:
        """Bytes a second. `auto` assumes the last, in app/service/devices.py."""
        host = np.ones(nbytes, np.uint8)
        source, target = (self._backend.empty(host.shape, host.dtype) for _ in range(2))

        def there_and_back() -> None:
            self._backend.download(self._backend.upload(host), host)

        copies = {"copy": partial(self._backend.copy, source, target), "bus": there_and_back}
        return {name: 2 * nbytes / seconds for name, seconds in self._race(copies).items()}


def _small_step() -> Any:
    """It traces its program with the client, which need not be installed."""
    sys.path.append(str(ROOT / "client"))
    from bench import small_step

    return small_step


def _our_step(dtype: str) -> Callable[[int, dict[str, np.ndarray]], float]:
    source, weights = _small_step().source(), _small_step().weights()
    start = {name: x.astype(dtype_named(dtype)) for name, x in weights.items()}
    program, resources = Program(json.dumps(source)), Resources(Memory(_ANY_BYTES))
    backend: Any = open_backend(GPU, dataclasses.replace(resources, memos=Memos(_ANY_BYTES)))
    state = {
        f"{group}.{name}": backend.upload(x if group == "w" else np.zeros_like(x))
        for group in "wmv"
        for name, x in start.items()
    }
    loss, *kept = source["outputs"]

    def place(name: str, spec: TensorSpec) -> Any:
        return (np.empty if name == loss else backend.lasting)(spec.shape, spec.dtype)

    def step(t: int, batch: dict[str, np.ndarray]) -> float:
        tensors, call = state | batch, Call(program, program.bind("step", {"t": str(t)}))
        planned = plan(call, {name: TensorSpec.of(x) for name, x in tensors.items()})
        results = execute(planned, tensors, backend, place)
        state.update(zip(list(state), (results[name] for name in kept), strict=True))
        return float(results[loss])

    return step


def _stack(make: Maker) -> Workload:
    tensors = {name: make.normal(make.n(4096), 64, 64) for name in "ab"}
    return Workload("matmul", {}, tensors, [lambda a, b: a @ b])


def _chain(make: Maker) -> Workload:
    steps = {"p": ("multiply", "a", "b"), "s": ("sigmoid", "p"), "y": ("add", "s", "a")}
    tensors = {name: make.normal(make.n(16384), 1024) for name in "ab"}
    return Workload(graph("a b", "y", **steps), {}, tensors, [lambda a, b: (a * b).sigmoid() + a])


def _sum(make: Maker) -> Workload:
    return Workload("sum", {}, {"x": abs(make.normal(make.n(16384), 1024))}, [lambda x: x.sum()])


LIMITS = {
    "stack-of-products": _stack,
    "element-wise-chain": _chain,
    "sum": _sum,
    "softmax": WORKLOADS["softmax-rows"],
}


def ratio(row: Row) -> float | None:
    """The best peer's time, or the limit's, over ours."""
    others = [row[side] for side in (*_PEERS, "limit") if side in row]
    return min(others) / row["ours"] if others else None


def _jobs(bench: Bench, part: str, variant: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    if part == "step":
        yield "small-step", partial(bench.step, *VARIANTS[variant])
    measure = bench.limit if part == "limits" else bench.against_peers
    for name in {"ops": WORKLOADS, "layers": layers.LAYERS, "limits": LIMITS}.get(part, ()):
        yield name, partial(measure, name, *VARIANTS[variant])


def _rows(jobs: Iterator[tuple[str, Callable[[], Row]]]) -> Iterator[tuple[str, Row | str]]:
    """Each workload's times, or why it has none."""
    end = time.monotonic() + _PART_SECONDS
    for name, job in jobs:
        try:
            yield name, job() if time.monotonic() < end else "no time was left: name it to run it"
        except Exception as error:
            # A peer that runs out of memory must not cost the other workloads their figures.
            yield name, f"FAILED: {type(error).__name__}: {str(error)[:300]}"
        rest(GPU)
        torch.cuda.empty_cache()


def _line(name: str, row: Row | str) -> str:
    if isinstance(row, str):
        return f"{name:24}{row}"
    cells = "  ".join(f"{side} {1e3 * seconds:.3f}" for side, seconds in row.items())
    return f"{name:24}{cells}" + (f"  ratio {ratio(row):.2f}" if ratio(row) else "")


def _jax_has_a_gpu() -> bool:
    # It would take most of the GPU's memory, and multiply float32 with fewer digits.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    return jax.default_backend() == "gpu"


def run(bench: Bench, setting: str, names: list[str], path: Path) -> bool:
    """Adds to the results file, unless that is of another setting. Tells whether nothing failed."""
    known = json.loads(path.read_text()) if path.exists() else {}
    results = known if known.get("setting") == setting else {"setting": setting, "parts": {}}
    results["bytes a second"] = rates = bench.rates(bench.flush_bytes)
    print(setting, *(f"{name}: {rate / 1e9:.1f} GB/s" for name, rate in rates.items()), sep="; ")
    parts, variants = ([n for n in each if n in names] or list(each) for each in (PARTS, VARIANTS))
    chosen, sound = set(names) - {*PARTS, *VARIANTS}, True
    for variant in variants:
        for part in parts:
            jobs = [job for job in _jobs(bench, part, variant) if not chosen or job[0] in chosen]
            if not jobs:
                continue
            print(f"\n== {part}, {variant}. Times are in ms.", flush=True)
            rows = results["parts"].setdefault(f"{part}, {variant}", {})
            for name, rows[name] in _rows(iter(jobs)):
                print(_line(name, rows[name]), flush=True)
                sound &= not str(rows[name]).startswith("FAILED")
                path.write_text(json.dumps(results, indent=1) + "\n")
            if ratios := [r for x in rows.values() if isinstance(x, dict) and (r := ratio(x))]:
                mean = statistics.geometric_mean(ratios)
                print(f"Of {len(ratios)}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    return sound


def main() -> None:
    names = [*PARTS, *VARIANTS, *WORKLOADS, *layers.LAYERS, "small-step", *LIMITS]
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=7, help="each side's best of these counts")
    parser.add_argument("--results", type=Path, default=ROOT / "docs/gpu-results.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no part, variant or workload {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.exit(1, "this needs a GPU, and a build of PyTorch that has CUDA\n")
    warnings.simplefilter("ignore", UserWarning)
    torch.set_float32_matmul_precision("highest")
    bench = Bench(arguments.rounds, has_jax=_jax_has_a_gpu())
    setting = f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, "
    setting += f"PyTorch {torch.__version__}" + ("" if bench.has_jax else ", JAX has no GPU")
    parser.exit(not run(bench, setting, arguments.names, arguments.results))


if __name__ == "__main__":
    main()

"""Runs an op as a program does: once for `out`, and later for one gradient with little kept."""

import numpy as np

from app.kernels import Resources, open_backend
from app.ops.checks import converted
from app.tensors import TensorSpec, is_float
from tests.support.compute import FencedMemory


class _Freed:
    """What is left of an input that no gradient reads."""

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.ndim, self.size = array.ndim, array.size

    def __len__(self):
        return self.shape[0]


class _Step:
    def __init__(self, name, backend, params, inputs, wanted, saved, grad):
        self.name, self.backend, self.params, self.inputs = name, backend, params, inputs
        self.saved, self._wanted, self._grad, self.results = saved, wanted, grad, {}

    def wants(self, name):
        return name in self._wanted

    def result(self, name, dtype=None, open_size=0):
        if not self.wants(name):
            return None
        spec = self._wanted[name].closed(open_size)
        self.results[name] = self.backend.empty(spec.shape, dtype or spec.dtype)
        return self.results[name]

    def forward(self, name, array):
        assert array.shape == self._wanted[name].shape
        self.results[name] = array

    def grad_out(self, shape, dtype):
        return None if self._grad is None else converted(self.backend, self._grad, dtype, shape)


def run_in_passes(op, tensors, device="cpu", name=None, threads=2, together=False, **params):
    """For an `Op` record, listed or not, and values that share a dtype.

    With `together`, all gradients come from one pass.
    """
    backend = open_backend(device, Resources(FencedMemory(4 << 30), threads))
    inputs = {key: backend.upload(np.array(array, order="C")) for key, array in tensors.items()}
    return run_on(backend, op, inputs, params, name, together)


def run_on(backend, op, inputs, params, name=None, together=False):
    inputs, params = dict(inputs), op.defaults | params
    with np.errstate(all="ignore"), backend.session():
        grad = inputs.pop("grad_out", None)
        specs = {key: TensorSpec.of(array) for key, array in inputs.items()}

        def one_pass(wanted, given, saved=None, grad=None):
            step = _Step(name or op.name, backend, params, given, wanted, saved, grad)
            op.compute(step)
            return {k: converted(backend, step.results[k], s.dtype) for k, s in wanted.items()}

        results = one_pass({"out": op.infer(specs, params).results["out"]}, inputs)
        floats = [key for key, spec in specs.items() if grad is not None and is_float(spec.dtype)]
        for keys in [floats] if together else [[key] for key in floats]:
            reads = {read for key in keys for read in op.reads(key, params)} if op.reads else inputs
            given = {k: array if k in reads else _Freed(array) for k, array in inputs.items()}
            saved = results["out"] if "out" in reads else None
            results |= one_pass({f"grad_{key}": specs[key] for key in keys}, given, saved, grad)
        return {key: backend.fetch(array) for key, array in results.items()}

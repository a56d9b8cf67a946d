"""Real NVRTC compiles every scalar function, in each dtype that an op uses it in."""

import itertools
import pickle
import re
import subprocess
import sys
from unittest.mock import patch

from app.kernels.functions import FUNCTIONS
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term
from app.kernels.numpy import maps
from app.tensors import BOOL, NUMBERS
from tests.samples import SAMPLERS, samplers
from tests.support import ROOT

# In a process that has no emulator.
_COMPILE = """
import pickle, sys
from app.kernels.cuda.compiling import compile_module
from app.kernels.cuda.maps import module_of
for kernel, pack in pickle.load(sys.stdin.buffer):
    assert compile_module(module_of(kernel, pack), "90").startswith(b"\\x7fELF")
"""
_USES_IN_A_MAP = 48


def _uses():
    """Each is a function, its dtype, and those of its operands."""
    uses = {(CONVERT, a, (b,)) for a, b in itertools.permutations((*NUMBERS, BOOL), 2)}
    applied = maps.applied

    def noting(term, operands):
        uses.add((term.function, term.dtype, tuple(each.dtype.name for each in operands)))
        return applied(term, operands)

    with patch.object(maps, "applied", noting):
        for op, dtype in samplers("float32", "float64", "int8", "uint32", "int64", "uint64"):
            for seed in range(4):
                SAMPLERS[op].sample(seed, dtype).run("numpy")
    for name in FUNCTIONS.keys() - {function for function, *_ in uses}:
        function = FUNCTIONS[name]
        arity = len(set(re.findall(r"\{\d\}", function.cuda)))
        uses.add((name, BOOL if function.gives_bool else "float32", ("float32",) * arity))
    return sorted(uses)


def _map_of(uses):
    """All three kinds of operand take turns, and every result is stored."""
    terms, outputs = [Term(POSITION, "int64", varies=(True, True))], [0]
    kinds = itertools.cycle([(LOAD, (True, True)), (LOAD, (True, False)), (CONSTANT, ())])
    for function, dtype, operands in uses:
        first = len(terms)
        terms += [
            Term(kind, of, (), varies) for of, (kind, varies) in zip(operands, kinds, strict=False)
        ]
        outputs.append(len(terms))
        terms.append(Term(function, dtype, tuple(range(first, len(terms)))))
    return Map(2, tuple(terms), tuple(outputs))


def test_nvrtc_compiles_every_function_and_conversion(thorough):
    uses = _uses()
    if not thorough:
        # Each function in float32, and a sample of the other dtypes.
        uses = [use for n, use in enumerate(uses) if "float32" in use[2] or n % 8 == 0]
    starts = range(0, len(uses), _USES_IN_A_MAP)
    kernels = [_map_of(uses[start : start + _USES_IN_A_MAP]) for start in starts]
    jobs = pickle.dumps(list(zip(kernels, itertools.cycle([1, 2]))))
    command = [sys.executable, "-c", _COMPILE]
    done = subprocess.run(command, input=jobs, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

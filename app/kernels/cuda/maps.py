"""Renders a map as CUDA, and launches it.

A thread owns a pack of neighbouring elements of the last axis, which it moves in 128-bit loads and
stores. Where rows or addresses do not allow that, a pack is one element.
"""

import math
from collections.abc import Sequence

from app.cache import WeighedCache
from app.kernels.cuda.gpu import Gpu, OnGpu
from app.kernels.cuda.modules import Module
from app.kernels.functions import FUNCTIONS
from app.kernels.loops import RowTerm
from app.kernels.maps import CONSTANT, CONVERT, LOAD, POSITION, Map, Term
from app.tensors import Shape

_PACK_BYTES = 16
_MOST_IN_A_PACK = 8
_WORTH_TWO_LAUNCHES = 1 << 16

_MODULES: WeighedCache[Module] = WeighedCache(2000)


def evaluate(
    gpu: Gpu, kernel: Map, sizes: Shape, constants: Sequence[int],
    inputs: Sequence[OnGpu], outputs: Sequence[OnGpu],
) -> None:  # fmt: skip
    loads = (term for term in kernel.terms if term.function == LOAD)
    packed = [*outputs, *(a for a, term in zip(inputs, loads, strict=True) if term.varies[-1])]
    pack = min(_PACK_BYTES // min(each.itemsize for each in packed), _MOST_IN_A_PACK)
    count = math.prod(sizes)
    # The few elements that end a long flat map get a launch of their own.
    is_ragged = sizes[-1] % pack and (kernel.rank > 1 or count < _WORTH_TWO_LAUNCHES)
    if is_ragged or any(each.address % _PACK_BYTES for each in packed):
        pack = 1
    whole = count - count % pack
    for start, packs, size in ((0, whole // pack, pack), (whole, count - whole, 1)):
        if packs:
            arguments = (start, packs, *sizes, *constants, *inputs, *outputs)
            gpu.launch(_module(kernel, size), "map", packs, *arguments)


def _module(kernel: Map, pack: int) -> Module:
    if (module := _MODULES.get((kernel.key, pack))) is None:
        _MODULES.put((kernel.key, pack), module := module_of(kernel, pack), weight=1)
    return module


def expression_of(term: Term | RowTerm, operands: Sequence[str]) -> str:
    if term.function == CONVERT:
        return f"converted<{term.dtype}>({operands[0]})"
    return FUNCTIONS[term.function].cuda.format(*operands)


def module_of(kernel: Map, pack: int) -> Module:
    def start(varies: Sequence[bool]) -> str:
        """Where the pack's first element lies in an array that has only these axes."""
        if all(varies):
            return "first"
        text = "0"
        for axis in (axis for axis, moves in enumerate(varies) if moves):
            text = f"({text}) * size{axis} + at{axis}"
        return text

    constants, inputs, outputs, before, each, after = ([] for _ in range(6))
    for axis in reversed(range(1, kernel.rank)):
        before.append(f"const i64 at{axis} = divided(rest, size{axis});")
    before.append("const i64 at0 = rest;")
    for n, term in enumerate(kernel.terms):
        if term.function == CONSTANT:
            constants.append(f"i64 word{n}")
            value = f"from_word<{term.dtype}>(word{n})"
        elif term.function == POSITION:
            value = start(term.varies) + " + k" * term.varies[-1]
        elif term.function == LOAD:
            inputs.append(f"const {term.dtype}* __restrict__ in{n}")
            count = pack if term.varies[-1] else 1
            before.append(f"const auto p{n} = load_pack<{count}>(in{n} + ({start(term.varies)}));")
            value = f"p{n}.items[{'k' if count > 1 else 0}]"
        else:
            value = expression_of(term, [f"v{operand}" for operand in term.operands])
        each.append(f"const {term.dtype} v{n} = {value};")
    for place, n in enumerate(kernel.outputs):
        dtype = kernel.terms[n].dtype
        outputs.append(f"{dtype}* __restrict__ out{place}")
        before.append(f"Packed<{dtype}, {pack}> result{place};")
        each.append(f"result{place}.items[k] = v{n};")
        after.append(f"store_pack(out{place} + first, result{place});")

    sizes = [f"i64 size{axis}" for axis in range(kernel.rank)]
    parameters = (*sizes, *constants, *inputs, *outputs)
    lines = [
        '#include "functions.cuh"',
        f"KERNEL map(i64 start, i64 packs, {', '.join(parameters)}) {{",
        f"FOR_EACH(pack, packs) {{\nconst i64 first = start + pack * {pack};\ni64 rest = first;",
        *before,
        f"#pragma unroll\nfor (int k = 0; k < {pack}; ++k) {{", *each, "}",
        *after,
        "}\n}\n",
    ]  # fmt: skip
    return Module("map.cu", (), "\n".join(lines))

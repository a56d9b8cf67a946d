"""Renders a loop as CUDA. loops.cuh describes its tasks, and rows.py computes its terms.

A warp is cut into teams that are just wide enough for a row, and the teams take the rows of the
warp's task in turn. All lanes go through the same steps, so that they can shuffle: a team that has
run out of rows computes the last one again, and drops the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from app.kernels.cuda.modules import BLOCK, WARP, Module, power_of_two
from app.kernels.cuda.rows import (
    BY_GROUP,
    BY_ROW,
    MOST_IN_A_PACK,
    ONCE,
    Pack,
    Rows,
    layout,
    pack_size,
)
from app.kernels.loops import BY_GROUP as GROUPED_KINDS
from app.kernels.loops import PRODUCT, Loop, RowTerm, Sink
from app.kernels.maps import CONSTANT, LOAD
from app.tensors import dtype_named

# The most steps of a warp in one task.
_STEPS = 16
# A part of a group may still have this many rows, which keeps the partial results small.
_LEAST_PART = 128
# With no more statements than this for a row, there are registers for two rows at a time.
_FEW_STATEMENTS = 48


class Rendered(NamedTuple):
    module: Module
    # The most rows of a task.
    part: int
    # Of one row, as `Pace` counts it.
    row_work: int


def render(kernel: Loop, sinks: Sequence[Sink], aligned: bool) -> Rendered:
    """For these sinks in place of the loop's own. None is an outer product."""
    return _Renderer(kernel, sinks, aligned).rendered()


class _Renderer:
    def __init__(self, kernel: Loop, sinks: Sequence[Sink], aligned: bool) -> None:
        self._kernel, self._grouped = kernel, any(sink.kind in GROUPED_KINDS for sink in sinks)
        widest = max(term.width for term in kernel.terms)
        team = min(power_of_two(widest // pack_size(widest)), WARP)
        self._part = max(WARP // team * _STEPS, _LEAST_PART if self._grouped else 0)
        # The blocks that must fit a multiprocessor. Left to itself, the compiler spills for more.
        multiplies = any(term.function == PRODUCT for term in kernel.terms)
        self._blocks = 3 - multiplies if widest <= WARP * MOST_IN_A_PACK else 1
        self._rows = Rows(kernel, team, self._grouped, aligned)
        self._results: list[str] = []
        # Statements for the end of a task: for any, for a whole group, and for a part of one.
        self._after_task: list[str] = []
        self._after_group: list[str] = []
        self._after_part: list[str] = []
        self._at_end: list[str] = []
        self._merges: list[str] = []
        for number, sink in enumerate(sinks):
            if sink.kind == "store":
                self._store(number, sink)
            else:
                self._reduce(number, sink)

    def _write(self, array: str, dtype: str, row: str, width: int, pack: Pack, *items: str) -> str:
        start = f"{array} + {row} * {width} + {self._rows.by_lane(pack.first)}"
        packed = f"Packed<{dtype}, {pack.size}>{{{{{', '.join(items)}}}}}"
        store = f"store_pack<{int(self._rows.aligned)}>({start}, {packed});"
        return f"if ({self._rows.holds(pack.owned)}) {store}"

    def _store(self, number: int, sink: Sink) -> None:
        rows, term = self._rows, self._kernel.terms[sink.terms[0]]
        self._results.append(f"{sink.dtype}* __restrict__ out{number}")
        for pack in layout(term.width, rows.team):
            items = [rows.register(sink.terms[0], each) for each in pack.registers()]
            if sink.dtype != term.dtype:
                items = [f"converted<{sink.dtype}>({item})" for item in items]
            write = self._write(
                f"out{number}", sink.dtype, "(row - first)", term.width, pack, *items
            )
            rows.statements[BY_ROW].append(f"if (live) {write}")

    def _reduce(self, number: int, sink: Sink) -> None:
        rows, term = self._rows, self._kernel.terms[sink.terms[0]]
        width, by_group = term.width, sink.kind in GROUPED_KINDS
        running = f"RunningSum<{int(sink.kind == 'mean')}>"
        if sink.kind in ("max", "min"):
            running = f"RunningExtreme<{term.dtype}, {int(sink.kind == 'max')}>"
        # Each output's name and dtype, and its value as a format of an accumulator.
        outputs = [(f"out{number}", sink.dtype, f"converted<{sink.dtype}>({{}}.result(count))")]
        outputs += [(f"ties{number}", term.dtype, f"{term.dtype}({{}}.ties)")] * sink.counts_ties
        if by_group:
            self._results += (f"{dtype}* __restrict__ {name}" for name, dtype, _ in outputs)
            self._merges += (
                f"for (int column = threadIdx.x / WARP; column < {width}; column += WARPS) {{",
                f"const auto own = over_parts(partials{number}, cuts, {width}, column);",
                "if (threadIdx.x % WARP) continue;",
                *(
                    f"{x}[cuts.group * {width} + column] = {f.format('own')};"
                    for x, _, f in outputs
                ),
                "}",
            )
        self._results.append(f"{running}* __restrict__ partials{number}")

        for place, pack in enumerate(layout(width, rows.team)):
            names = [f"running{number}_{place}_{k}" for k in range(pack.size)]
            rows.statements[BY_GROUP if by_group else ONCE].append(f"{running} {', '.join(names)};")
            for name, elements in zip(names, pack.registers(), strict=True):
                value = rows.register(sink.terms[0], elements)
                rows.statements[BY_ROW].append(f"if (live) {name}.add({value});")
            merges = [f"over_warp<TEAM>({name});" for name in names]
            slot = "task.slot" if by_group else "warp"
            partial = self._write(f"partials{number}", running, slot, width, pack, *names)
            if not by_group:
                self._at_end += (*merges, f"if (leader == 0) {partial}")
                continue
            self._after_task += merges
            self._after_part.append(partial)
            for array, dtype, value in outputs:
                items = map(value.format, names)
                self._after_group.append(self._write(array, dtype, "row0", width, pack, *items))

    def rendered(self) -> Rendered:
        kernel, rows, grouped = self._kernel, self._rows, self._grouped
        terms, indices = list(enumerate(kernel.terms)), range(len(kernel.padded))
        groups = "const i64* __restrict__ keys, const i64* __restrict__ offsets"
        parameters = [
            f"i64 first, i64 last, i64 tasks, {groups}, const i64* __restrict__ order",
            *(f"i64 word{n}" for n, term in terms if term.function == CONSTANT),
            *(f"const int32* __restrict__ index{n}, i64 size{n}" for n in indices),
            *(f"const {t.dtype}* __restrict__ in{n}" for n, t in terms if t.function in _READERS),
            *self._results,
        ]
        start_task = _START_GROUP if grouped else _START_RUN
        few = len(rows.statements[BY_ROW]) <= _FEW_STATEMENTS
        lines = [
            '#include "loops.cuh"',
            f"constexpr int TEAM = {rows.team}, PART = {self._part}, WARPS = {BLOCK // WARP};",
            *(f"__device__ const int table{n}{table}" for n, table in enumerate(rows.tables)),
            f"KERNEL __launch_bounds__(WARPS * WARP, {self._blocks})",
            f"loop({', '.join(parameters)}) {{",
            "const int lane = threadIdx.x % TEAM, leader = threadIdx.x % WARP - lane;",
            *rows.statements[ONCE],
            "FOR_EACH_WARP(number, tasks) {", start_task, *rows.statements[BY_GROUP],
            f"#pragma unroll {2 if few else 1}", _START_ROW,
            *(f"const i64 row{n} = index{n}[place];" for n in indices[grouped:]),
            *rows.statements[BY_ROW],
            "}",
        ]  # fmt: skip
        if grouped:
            lines += (
                *self._after_task, "if (leader != 0 || row0 == size0) continue;",
                "if (task.slot == WHOLE_GROUP) {", *self._after_group,
                "} else {", *self._after_part, "}",
            )  # fmt: skip
        lines += (
            "}",
            "const i64 warp = blockIdx.x * WARPS + threadIdx.x / WARP;",
            *self._at_end,
            "}",
        )
        if grouped:
            head = (
                f"KERNEL merge_parts(i64 all_cuts, {groups}, i64 size, {', '.join(self._results)})"
            )
            lines += (f"{head} {{", _START_MERGE, *self._merges, "}\n}")
        module = Module("loop.cu", (), "\n".join(lines) + "\n")
        return Rendered(module, self._part, sum(_work(kernel, term) for term in kernel.terms))


def _work(kernel: Loop, term: RowTerm) -> int:
    if term.function == PRODUCT:
        return kernel.terms[term.operands[0]].width * term.width
    return term.width * (dtype_named(term.dtype).itemsize if term.function == LOAD else 1)


_READERS = (LOAD, PRODUCT)
_START_RUN = """\
const i64 start = first + number * PART;
const Task task = {0, start, lesser(start + PART, last), WHOLE_GROUP};"""
_START_GROUP = """\
const Task task = task_of<PART>(number, pieces(last, PART), keys, offsets);
if (task.group < 0) continue;
const i64 row0 = task.group, count = task.end - task.start;"""
_START_ROW = """\
for (int step = task.start; step < int(task.end); step += WARP / TEAM) {
const bool live = step + leader / TEAM < int(task.end);
const int place = live ? step + leader / TEAM : int(task.end) - 1;
const i64 row = row_at(order, place);"""
# A block owns a cut. The group past the last one holds the padding, and has no result.
_START_MERGE = """\
for (i64 cut = blockIdx.x; cut < all_cuts; cut += gridDim.x) {
const Cuts cuts = cuts_from<PART>(cut, keys, offsets);
if (cuts.count == 0 || cuts.group == size) continue;
const i64 count = cuts.rows;"""

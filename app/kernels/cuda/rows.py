"""The terms of a loop for one row, as CUDA statements on the registers of a team of lanes.

A register holds one element of a term in each lane, and is computed when it is first asked for.
To rearrange a term is to ask its operand for other elements, which costs nothing at run time. Only
sums and products are computed in one fixed layout, and then move between lanes by shuffles.

A term has the same bits in every layout, and so in every kernel. The gradient of a maximum needs
that, as it computes the rows again and compares them with the maximum.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from app.kernels.cuda.maps import expression_of
from app.kernels.cuda.modules import power_of_two
from app.kernels.loops import OWN, PRODUCT, REARRANGE, SHARED, SUM, ZERO, Loop
from app.kernels.maps import CONSTANT, LOAD, POSITION
from app.tensors import pieces

# For each lane of a team, the element that a register holds there. None is any.
Elements = tuple[int | None, ...]
# How often a statement runs.
ONCE, BY_GROUP, BY_ROW = range(3)
# The neighbouring elements that a lane moves in one access.
MOST_IN_A_PACK = 4
# After so many layouts of a term, any other is shuffled together. That bounds the code's size.
_MOST_LAYOUTS = 4


class Pack(NamedTuple):
    """Registers with neighbouring elements."""

    first: Elements
    size: int
    # `first`, but with each element in only one of the lanes that hold it.
    owned: Elements

    def registers(self) -> list[Elements]:
        return [_moved(self.first, k) for k in range(self.size)]


def _moved(elements: Elements, distance: int) -> Elements:
    return tuple(None if each is None else each + distance for each in elements)


def pack_size(width: int) -> int:
    return min(width & -width, MOST_IN_A_PACK)


def layout(width: int, team: int) -> list[Pack]:
    """Where a row lies unless something else is asked for. A narrow one is spread over the team."""
    if width <= team:
        copies = team // power_of_two(width)
        held = tuple(lane // copies if lane < width * copies else None for lane in range(team))
        return [Pack(held, 1, tuple(None if n % copies else e for n, e in enumerate(held)))]
    size = min(pack_size(width), power_of_two(pieces(width, team)))
    starts = (range(start, start + team * size, size) for start in range(0, width, team * size))
    firsts = (tuple(each if each < width else None for each in lanes) for lanes in starts)
    return [Pack(first, size, first) for first in firsts]


class Rows:
    """Its statements read `lane`, `in3` and `word3` for term 3, and `row0`, `size0` for index 0.

    The row's own place in its arrays is `row`.
    """

    def __init__(self, kernel: Loop, team: int, grouped: bool, aligned: bool) -> None:
        """With `aligned`, all arrays start at multiples of 16 bytes."""
        self._terms, self._padded = kernel.terms, kernel.padded
        self.team, self.aligned = team, aligned
        self.tables: list[str] = []
        self.statements: tuple[list[str], ...] = ([], [], [])
        self._named: dict[tuple[int, str, str], str] = {}
        self._known: dict[tuple[int, Elements], str] = {}
        self._computed: Counter[int] = Counter()
        self._products: dict[int, dict[Elements, str]] = {}
        self._levels: list[int] = []
        for term in kernel.terms:
            of_group = grouped and term.source == 0
            own = ONCE if term.source == SHARED else BY_GROUP if of_group else BY_ROW
            self._levels.append(max([own, *(self._levels[each] for each in term.operands)]))

    def _define(self, level: int, dtype: str, expression: str) -> str:
        if (level, dtype, expression) not in self._named:
            name = self._named[level, dtype, expression] = f"v{len(self._named)}"
            self.statements[level].append(f"const {dtype} {name} = {expression};")
        return self._named[level, dtype, expression]

    def by_lane(self, numbers: Elements) -> str:
        """An expression with these values. For None it gives the least of them."""
        least = min(each for each in numbers if each is not None)
        steps = [0 if each is None else each - least for each in numbers]
        if not any(steps):
            return str(least)
        if steps == [lane * steps[1] for lane in range(self.team)]:
            return f"(lane * {steps[1]} + {least})"
        table = f"[] = {{{', '.join(map(str, steps))}}};"
        if table not in self.tables:
            self.tables.append(table)
        return f"({self._define(ONCE, 'int', f'table{self.tables.index(table)}[lane]')} + {least})"

    def holds(self, elements: Elements) -> str:
        """A condition: whether the lane has an element."""
        mask = sum(1 << lane for lane, each in enumerate(elements) if each is not None)
        return f"({mask:#x}u >> lane & 1)" if None in elements else "true"

    def register(self, number: int, elements: Elements) -> str:
        if (number, elements) not in self._known:
            self._known[number, elements] = self._new_register(number, elements)
        return self._known[number, elements]

    def _new_register(self, number: int, elements: Elements) -> str:
        term, level = self._terms[number], self._levels[number]
        if term.function == CONSTANT:
            return self._define(ONCE, term.dtype, f"from_word<{term.dtype}>(word{number})")
        if term.function == LOAD:
            return self._load(number, elements)
        if term.function == POSITION:
            position = f"{_row(term.source)} * {term.width} + {self.by_lane(elements)}"
            return self._define(level, term.dtype, position)

        usual = [each for pack in layout(term.width, self.team) for each in pack.registers()]
        self._computed[number] += 1
        worn = self._computed[number] > _MOST_LAYOUTS * max(len(usual), MOST_IN_A_PACK)
        if elements not in usual and (worn or term.function in (SUM, PRODUCT)):
            return self._shuffled(number, usual, elements)
        if term.function == REARRANGE:
            return self._rearranged(number, elements)
        if term.function == SUM:
            return self._sum(number, elements)
        if term.function == PRODUCT:
            return self._product(number)[elements]
        operands = [self.register(each, elements) for each in term.operands]
        return self._define(level, term.dtype, expression_of(term, operands))

    def _load(self, number: int, elements: Elements) -> str:
        term, level = self._terms[number], self._levels[number]
        size = pack_size(term.width) if self.aligned else 1
        while len(within := {each % size for each in elements if each is not None}) > 1:
            size //= 2
        item, row, packed = within.pop(), _row(term.source), f"Packed<{term.dtype}, {size}>"
        start = f"in{number} + {row} * {term.width} + {self.by_lane(_moved(elements, -item))}"
        loaded = f"load_pack<{size}>({start})"
        if term.source >= 0 and self._padded[term.source]:
            loaded = f"{row} < size{term.source} ? {loaded} : {packed}{{}}"
        return f"{self._define(level, packed, loaded)}.items[{item}]"

    def _chosen(self, number: int, choices: Sequence[tuple[Elements, str]]) -> str:
        """In each lane, the first choice that has an element there, or else the last."""
        if len(choices) == 1:
            return choices[0][1]
        tests = "".join(f"{self.holds(lanes)} ? {value} : " for lanes, value in choices[:-1])
        return self._define(self._levels[number], self._terms[number].dtype, tests + choices[-1][1])

    def _rearranged(self, number: int, elements: Elements) -> str:
        term, start, choices = self._terms[number], 0, []
        picks = [None if each is None else term.picks[each] for each in elements]
        for operand in term.operands:
            span = range(start, start := start + self._terms[operand].width)
            own = tuple(p - span.start if p is not None and p in span else None for p in picks)
            if any(each is not None for each in own):
                choices.append((own, self.register(operand, own)))
        if ZERO in picks:
            choices.append((elements, self._define(ONCE, term.dtype, "{}")))
        return self._chosen(number, choices)

    def _shuffled(self, number: int, usual: Sequence[Elements], elements: Elements) -> str:
        choices = []
        for held in usual:
            lanes = tuple(
                None if e is None or e not in held else lane if held[lane] == e else held.index(e)
                for lane, e in enumerate(elements)
            )
            if all(each is None for each in lanes):
                continue
            value = self.register(number, held)
            if any(each not in (None, lane) for lane, each in enumerate(lanes)):
                moved = f"shuffled({value}, leader + {self.by_lane(lanes)})"
                value = self._define(self._levels[number], self._terms[number].dtype, moved)
            choices.append((lanes, value))
        return self._chosen(number, choices)

    def _sum(self, number: int, elements: Elements) -> str:
        """A tree over the bits of a term's place: the two lowest, and then from the highest down.

        The lanes that hold one element share its terms. So some bits pick a lane, and the others a
        register, but the tree is the same.
        """
        term, level = self._terms[number], self._levels[number]
        length = len(term.picks) // term.width
        sharers = min(max(self.team // power_of_two(term.width), 1), power_of_two(length))
        run = min(pack_size(length), power_of_two(length) // sharers)
        # To add it changes nothing, not even the sign of a zero.
        nothing = f"{term.dtype}(-0.0)"

        def tree(bits: Sequence[int], start: int) -> str:
            if start >= length:
                return nothing
            if not bits:
                places = (start + lane % sharers * run for lane in range(self.team))
                own = tuple(
                    None if each is None or place >= length else term.picks[each * length + place]
                    for each, place in zip(elements, places, strict=True)
                )
                choices = [(own, self.register(term.operands[0], own)), (elements, nothing)]
                return self._chosen(number, choices[: 1 + (own.count(None) > elements.count(None))])
            left = tree(bits[:-1], start)
            if run <= bits[-1] < run * sharers:
                right = f"exchanged({left}, {bits[-1] // run})"
            else:
                right = tree(bits[:-1], start + bits[-1])
            if right == nothing:
                return left
            return self._define(level, term.dtype, f"plus({left}, {right})")

        bits = [1 << n for n in range((length - 1).bit_length())]
        return tree([*bits[:2], *reversed(bits[2:])], 0)

    def _product(self, number: int) -> dict[Elements, str]:
        """Each factor in turn goes to all lanes. The matrix is read through the cache."""
        if number in self._products:
            return self._products[number]
        term = self._terms[number]
        results: dict[Elements, str] = {}
        operand, columns = term.operands[0], layout(term.width, self.team)
        lines = []
        for pack in columns:
            for elements in pack.registers():
                results[elements] = f"product{number}_{len(results)}"
                lines.append(f"{term.dtype} {results[elements]} = 0;")
        for factors in layout(self._terms[operand].width, self.team):
            owners = [lane for lane, each in enumerate(factors.owned) if each is not None]
            spacing = owners[1] if len(owners) > 1 else 0
            lines.append(f"#pragma unroll 2\nfor (int n = 0; n < {len(owners)}; ++n) {{")
            for elements in factors.registers():
                factor = f"shuffled({self.register(operand, elements)}, leader + n * {spacing})"
                line = f"in{number} + ({elements[0]} + n * {factors.size}) * {term.width}"
                lines.append(f"{{\nconst {term.dtype} factor = {factor};")
                for pack in columns:
                    start = f"{line} + {self.by_lane(pack.first)}"
                    entries = f"load_pack<{pack.size}, {int(self.aligned)}>({start})"
                    lines.append(f"{{\nconst auto entries = {entries};")
                    for k, total in enumerate(results[each] for each in pack.registers()):
                        lines.append(f"{total} = times_plus(factor, entries.items[{k}], {total});")
                    lines.append("}")
                lines.append("}")
            lines.append("}")
        self.statements[self._levels[number]].extend(lines)
        self._products[number] = results
        return results


def _row(source: int) -> str:
    return {OWN: "row", SHARED: "0"}.get(source, f"row{source}")

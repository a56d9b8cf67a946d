"""The rows with the greatest values in each segment."""

from app.kernels.cpu import grouping, schedule
from app.kernels.cpu.lang import (
    Indices,
    Local,
    Values,
    Vec,
    Work,
    claims,
    inline,
    kernel,
    kernel_on_lines,
    lanes_of,
    load,
    mirror,
    prefetch,
    select,
    store,
)
from app.kernels.cpu.scanning import row_at
from app.kernels.cpu.schedule import (
    END_GROUP,
    END_PLACE,
    FIELDS,
    FIRST_GROUP,
    FIRST_PLACE,
    PART,
    WHOLE,
    places_of,
)
from app.kernels.cpu.team import Team, rows_in_chunk
from app.tensors import Array

# Up to this many leaders are kept in order, and more in a heap.
_MOST_IN_ORDER = 32
_LEAST_PART_ROWS = 64
_ROWS_AHEAD = 16


def top_rows(team: Team, x: Array, ids: Array, out: Array, smallest: bool, padded: bool) -> None:
    (count, width), (size, k, _) = x.shape, out.shape
    offsets, order = grouping.by_index(team, ids, size, padded)
    rows = rows_in_chunk(width)
    plan = schedule.of_groups(team, offsets, rows, max(rows, _LEAST_PART_ROWS * k))
    partials, held = team.empty((len(plan.parts), k, width)), Local(min(k, plan.longest))
    shared = (offsets, order, count, width, smallest, x, out, partials)
    if k == 1 and width > 1:
        team.launch(_lead_columns, len(plan.chunks), plan.chunks, *shared)
    else:
        team.launch(_select, len(plan.chunks), plan.chunks, *shared, k, False, held, held)
    if len(plan.merges):
        team.launch(_select, len(plan.merges), plan.merges, *shared, k, True, held, held)


@inline
def _beats(value: Vec, other: Vec) -> Vec:
    """NaN beats every number."""
    return (value > other) | ((value != value) & (other == other))


@inline
def _precedes(value: float, row: int, other: float, other_row: int) -> bool:
    return bool(_beats(value, other) or (row < other_row and not _beats(other, value)))


@inline
def _sink(values: Values, rows: Indices, count: int, at: int, value: float, row: int) -> None:
    """Puts a row at or below `at` in a heap, whose root is the last in rank."""
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count:
            child += _precedes(values[child], rows[child], values[child + 1], rows[child + 1])
        if not _precedes(value, row, values[child], rows[child]):
            break
        values[at], rows[at], at = values[child], rows[child], child
    values[at], rows[at] = value, row


@inline
def _admit(values: Values, rows: Indices, held: int, k: int, value: float, row: int) -> int:
    """Offers a row to the `held` leaders, none of them later. Gives their new number."""
    if k <= _MOST_IN_ORDER:
        if held < k or _beats(value, values[k - 1]):
            at = min(held, k - 1)
            while at > 0 and _beats(value, values[at - 1]):
                values[at], rows[at], at = values[at - 1], rows[at - 1], at - 1
            values[at], rows[at] = value, row
    elif held < k:
        at = held
        while at > 0 and not _beats(value, values[(at - 1) // 2]):
            values[at], rows[at], at = values[(at - 1) // 2], rows[(at - 1) // 2], (at - 1) // 2
        values[at], rows[at] = value, row
    elif _beats(value, values[0]):
        _sink(values, rows, k, 0, value, row)
    return min(held + 1, k)


@kernel
def _select(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, count: int, width: int,
    smallest: bool, x: Values, out: Indices, partials: Indices, k: int, merging: bool,
    values: Values, rows: Indices,
) -> None:  # fmt: skip
    """A thread owns whole groups, or a part of one. When `merging`, the parts' leaders compete."""
    for number in claims(work):
        chunk = chunks + number * FIELDS
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            result = out + group * k * width
            if merging:
                start, end = chunk[FIRST_PLACE] * k, chunk[END_PLACE] * k
            elif chunk[PART] != WHOLE:
                result = partials + chunk[PART] * k * width
            for column in range(width):
                held = 0
                for place in range(start, end):
                    row = partials[place * width + column] if merging else row_at(order, place)
                    if order and not merging and place + _ROWS_AHEAD < chunk[END_PLACE]:
                        prefetch(x + order[place + _ROWS_AHEAD] * width, 1)
                    if row < count:
                        value = mirror(x[row * width + column], smallest)
                        held = _admit(values, rows, held, k, value, row)
                for at in range(held, k):
                    result[at * width + column] = count
                for at in range(held - 1, -1, -1):
                    result[at * width + column] = rows[at if k <= _MOST_IN_ORDER else 0]
                    if k > _MOST_IN_ORDER:
                        _sink(values, rows, at, 0, values[at], rows[at])


@kernel_on_lines
def _lead_columns(
    work: Work, chunks: Indices, offsets: Indices, order: Indices, count: int, width: int,
    smallest: bool, x: Values, out: Indices, partials: Indices,
) -> None:  # fmt: skip
    """As `_select` with one leader, for a vector of columns at a time."""
    lanes = lanes_of(x)
    for number in claims(work):
        chunk = chunks + number * FIELDS
        for group in range(chunk[FIRST_GROUP], chunk[END_GROUP]):
            start, end = places_of(chunk, offsets, 0, group)
            result = out + group * width if chunk[PART] == WHOLE else partials + chunk[PART] * width
            for j in range(0, width, lanes):
                best, leader = load(x, 0, 0), load(out, 0, count)
                for place in range(start, end):
                    coming = row_at(order, min(place + _ROWS_AHEAD, chunk[END_PLACE] - 1))
                    prefetch(x + (coming * width + j), lanes)
                    row = row_at(order, place)
                    value = mirror(load(x + (row * width + j), width - j, 0), smallest)
                    won = _beats(value, best) | (leader == count)
                    best, leader = select(won, value, best), select(won, row, leader)
                store(result + j, width - j, leader)

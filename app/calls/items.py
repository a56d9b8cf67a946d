"""A batch's items, told apart by their tensors' names: `0/x`, `1/x` and so on."""

from collections.abc import Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from app.errors import Code, Problem
from app.formats.common import in_item, item_of

MAX_BATCH_ITEMS = 1 << 14
# The front process describes each tensor of a reply.
MAX_BATCH_RESULTS = 1 << 18

Thing = TypeVar("Thing")


def joined(from_body: Mapping[str, Thing], residents: Mapping[str, Thing]) -> dict[str, Thing]:
    for name in from_body:
        if name in residents:
            detail = f"{name} is in the body and in use=; give it once"
            raise Problem(Code.DUPLICATE_TENSOR, detail, name)
    return {**from_body, **residents}


class Items(NamedTuple, Generic[Thing]):
    shared: dict[str, Thing]
    # In the order of their numbers. A plain call has the one item "".
    own: dict[str, dict[str, Thing]]

    def of(self, item: str) -> dict[str, Thing]:
        return self.shared | self.own[item]


def is_a_batch(names: Collection[str]) -> bool:
    return "/" in "".join(names) and any(item_of(name)[0] for name in names)


def items_of(tensors: Mapping[str, Thing]) -> Items[Thing]:
    if not is_a_batch(tensors):
        return Items(dict(tensors), {"": {}})
    items: dict[str, dict[str, Thing]] = {}
    for whole, tensor in tensors.items():
        item, name = item_of(whole)
        items.setdefault(item, {})[name] = tensor
    shared = items.pop("", {})
    if len(items) > MAX_BATCH_ITEMS:
        detail = f"the batch has {len(items)} items, but the limit is {MAX_BATCH_ITEMS}"
        raise Problem(Code.BATCH_TOO_LARGE, detail)
    numbered = sorted(items, key=lambda item: (len(item), item))
    return Items(shared, {item: items[item] for item in numbered})


def check_result_count(count: int) -> None:
    if count > MAX_BATCH_RESULTS:
        detail = f"the items have {count} results or more, but the limit is {MAX_BATCH_RESULTS}"
        raise Problem(Code.BATCH_TOO_LARGE, f"{detail}; send fewer, or pick some with outputs=")


def of_item(item: str, problem: Problem) -> Problem:
    if not item:
        return problem
    return Problem(problem.code, f"item {item}: {problem}", in_item(item, problem.field or ""))

"""The types that the generated op methods and their table are written in."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, TypedDict, Union

from numpy.typing import ArrayLike

from gradwire._tensors import Tensor

if TYPE_CHECKING:
    from gradwire._traced import Traced

Input: TypeAlias = "ArrayLike | Tensor | Traced"
Size: TypeAlias = "int | Traced"
Axes: TypeAlias = Union[int, "Traced", Sequence[Size]]


class _SciPyMatrix(Protocol):
    def tocoo(self) -> Any: ...


# A sparse tensor of PyTorch's is an `Input` already. The dict is what `gradwire.coo` gives.
Sparse: TypeAlias = _SciPyMatrix | Mapping[str, Any]


class Options(TypedDict, total=False):
    """What every op takes. With `keep` the result stays on the server, and a handle is returned."""

    device: str | None
    timeout: float | None
    keep: str | Tensor | None
    ttl: float | None
    debug: Literal["nan", "profile"] | None


class OpFacts(NamedTuple):
    results: tuple[str, ...] = ("out",)
    # The inputs that hold positions, ids, shapes or conditions, and not values.
    indices: tuple[str, ...] = ()
    # The parameters that may be a traced size.
    sizes: tuple[str, ...] = ()
    # Whether it computes on integers.
    integers: bool = False
    elementwise: bool = False

    def is_index(self, name: str) -> bool:
        """It may be one of the numbered inputs, such as `index.2`."""
        return name.partition(".")[0] in self.indices

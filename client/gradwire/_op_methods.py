"""A typed method for each op."""

# `make generate` writes this file from the records in app/ops.

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack

from numpy.typing import DTypeLike

from gradwire._op_types import Axes, Input, Options, Size

Out = TypeVar("Out")


class Ops(ABC, Generic[Out]):
    @abstractmethod
    def _apply(self, op: str, inputs: Mapping[str, Any], /, **params: Any) -> Out:
        """Gives the op's first result."""

    def softmax(
        self,
        x: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """exp(x) over its sum along an axis."""
        return self._apply("softmax", {"x": x}, axis=axis, dtype=dtype, masked=masked, **options)

    def log_softmax(
        self,
        x: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """The logarithm of softmax, never clipped and accurate near 0."""
        return self._apply(
            "log_softmax", {"x": x}, axis=axis, dtype=dtype, masked=masked, **options
        )

    def softmax_backward(
        self,
        out: Input,
        grad_out: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """The gradient of softmax, from its saved result."""
        return self._apply(
            "softmax_backward",
            {"out": out, "grad_out": grad_out},
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def log_softmax_backward(
        self,
        out: Input,
        grad_out: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """The gradient of log-softmax, from its saved result."""
        return self._apply(
            "log_softmax_backward",
            {"out": out, "grad_out": grad_out},
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_softmax(
        self,
        indices: Input,
        values: Input,
        shape: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """Softmax over the stored entries of a COO tensor."""
        return self._apply(
            "sparse_softmax",
            {"indices": indices, "values": values, "shape": shape},
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_log_softmax(
        self,
        indices: Input,
        values: Input,
        shape: Input,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """Log-softmax over the stored entries of a COO tensor."""
        return self._apply(
            "sparse_log_softmax",
            {"indices": indices, "values": values, "shape": shape},
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_softmax_backward(
        self,
        indices: Input,
        out: Input,
        shape: Input,
        grad_out: Input,
        *,
        grad_out_indices: Input | None = None,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """The gradient of sparse softmax, from its saved result."""
        return self._apply(
            "sparse_softmax_backward",
            {
                "indices": indices,
                "out": out,
                "shape": shape,
                "grad_out": grad_out,
                "grad_out_indices": grad_out_indices,
            },
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_log_softmax_backward(
        self,
        indices: Input,
        out: Input,
        shape: Input,
        grad_out: Input,
        *,
        grad_out_indices: Input | None = None,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """The gradient of sparse log-softmax, from its saved result."""
        return self._apply(
            "sparse_log_softmax_backward",
            {
                "indices": indices,
                "out": out,
                "shape": shape,
                "grad_out": grad_out,
                "grad_out_indices": grad_out_indices,
            },
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def segment_softmax(
        self,
        x: Input,
        segment_ids: Input,
        *,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """Softmax over the rows of each segment."""
        return self._apply(
            "segment_softmax",
            {"x": x, "segment_ids": segment_ids},
            dtype=dtype,
            masked=masked,
            **options,
        )

    def segment_reduce(
        self,
        x: Input,
        segment_ids: Input,
        *,
        reduce: Literal["sum", "mean", "max", "min", "add", "amax", "amin"] = "sum",
        num_segments: Size | None = None,
        ties: Literal["split", "all"] = "split",
        compact: bool = False,
        **options: Unpack[Options],
    ) -> Out:
        """Pool the rows of each segment. An empty segment is 0."""
        return self._apply(
            "segment_reduce",
            {"x": x, "segment_ids": segment_ids},
            reduce=reduce,
            num_segments=num_segments,
            ties=ties,
            compact=compact,
            **options,
        )

    def gather(
        self,
        x: Input,
        index: Input,
        *,
        axis: int = 0,
        broadcast: bool = False,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Pick elements or whole slices along an axis."""
        return self._apply(
            "gather",
            {"x": x, "index": index},
            axis=axis,
            broadcast=broadcast,
            ignore_index=ignore_index,
            **options,
        )

    def take(self, x: Input, index: Input, *, axis: int = 0, **options: Unpack[Options]) -> Out:
        """Pick slices with an index of any rank, as `numpy.take`: an embedding look-up."""
        return self._apply("take", {"x": x, "index": index}, axis=axis, **options)

    def scatter(
        self,
        x: Input,
        index: Input,
        src: Input,
        *,
        axis: int = 0,
        reduce: Literal[
            "assign", "sum", "mean", "prod", "max", "min", "add", "amax", "amin", "mul", "multiply"
        ] = "assign",
        include_self: bool = True,
        broadcast: bool = False,
        **options: Unpack[Options],
    ) -> Out:
        """Write or reduce `src` into a copy of `x`, at elements or whole slices along an axis."""
        return self._apply(
            "scatter",
            {"x": x, "index": index, "src": src},
            axis=axis,
            reduce=reduce,
            include_self=include_self,
            broadcast=broadcast,
            **options,
        )

    def tensordot(
        self,
        a: Input,
        b: Input,
        axes: int | Sequence[Axes] | None = None,
        *,
        axes_a: Axes | None = None,
        axes_b: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Contract axes of `a` with axes of `b`."""
        return self._apply(
            "tensordot", {"a": a, "b": b}, axes_a=axes_a, axes_b=axes_b, axes=axes, **options
        )

    tensormmul = tensordot

    def matmul(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """The matrix product over the last two axes, as `numpy.matmul`."""
        return self._apply("matmul", {"a": a, "b": b}, **options)

    def add(self, a: Input, b: Input, *, alpha: float = 1.0, **options: Unpack[Options]) -> Out:
        """`a + alpha * b`, with broadcasting."""
        return self._apply("add", {"a": a, "b": b}, alpha=alpha, **options)

    def multiply(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a * b`, with broadcasting."""
        return self._apply("multiply", {"a": a, "b": b}, **options)

    def divide(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a / b` in floats, with broadcasting."""
        return self._apply("divide", {"a": a, "b": b}, **options)

    def pow(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a` to the power `b`, with broadcasting. Integers wrap, and take no negative power."""
        return self._apply("pow", {"a": a, "b": b}, **options)

    def where(self, condition: Input, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a` where `condition` holds and `b` elsewhere, with broadcasting."""
        return self._apply("where", {"condition": condition, "a": a, "b": b}, **options)

    def relu(self, x: Input, **options: Unpack[Options]) -> Out:
        """`x` where it is above 0, and 0 elsewhere. NaN stays NaN."""
        return self._apply("relu", {"x": x}, **options)

    def leaky_relu(self, x: Input, *, slope: float = 0.01, **options: Unpack[Options]) -> Out:
        """`x` where it is above 0, and `slope * x` elsewhere."""
        return self._apply("leaky_relu", {"x": x}, slope=slope, **options)

    def elu(self, x: Input, **options: Unpack[Options]) -> Out:
        """`x` where it is above 0, and `exp(x) - 1` elsewhere."""
        return self._apply("elu", {"x": x}, **options)

    def tanh(self, x: Input, **options: Unpack[Options]) -> Out:
        """The hyperbolic tangent."""
        return self._apply("tanh", {"x": x}, **options)

    def sigmoid(self, x: Input, **options: Unpack[Options]) -> Out:
        """`1 / (1 + exp(-x))`."""
        return self._apply("sigmoid", {"x": x}, **options)

    def exp(self, x: Input, **options: Unpack[Options]) -> Out:
        """The exponential."""
        return self._apply("exp", {"x": x}, **options)

    def log(self, x: Input, **options: Unpack[Options]) -> Out:
        """The natural logarithm."""
        return self._apply("log", {"x": x}, **options)

    def sqrt(self, x: Input, **options: Unpack[Options]) -> Out:
        """The square root."""
        return self._apply("sqrt", {"x": x}, **options)

    def dropout(
        self, x: Input, *, p: float = 0.5, seed: int = 0, **options: Unpack[Options]
    ) -> Out:
        """Set elements to 0 at random, and scale the others by `1 / (1 - p)`."""
        return self._apply("dropout", {"x": x}, p=p, seed=seed, **options)

    def sum(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        **options: Unpack[Options],
    ) -> Out:
        """The sum over axes. Integers wrap."""
        return self._apply("sum", {"x": x}, axes=axes, keepdims=keepdims, **options)

    def mean(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        **options: Unpack[Options],
    ) -> Out:
        """The mean over axes. Integers round down."""
        return self._apply("mean", {"x": x}, axes=axes, keepdims=keepdims, **options)

    def reshape(self, x: Input, shape: Axes, **options: Unpack[Options]) -> Out:
        """The same elements, in row-major order, in another shape."""
        return self._apply("reshape", {"x": x}, shape=shape, **options)

    def transpose(self, x: Input, axes: Axes | None = None, **options: Unpack[Options]) -> Out:
        """Put the axes in another order."""
        return self._apply("transpose", {"x": x}, axes=axes, **options)

    def concat(self, a: Input, b: Input, *, axis: int = 0, **options: Unpack[Options]) -> Out:
        """Join two tensors along an axis."""
        return self._apply("concat", {"a": a, "b": b}, axis=axis, **options)

    def cast(self, x: Input, dtype: DTypeLike, **options: Unpack[Options]) -> Out:
        """Convert to another dtype. To an integer, floats are cut toward 0 and clamped; NaN is
        0."""
        return self._apply("cast", {"x": x}, dtype=dtype, **options)

    def stop_gradient(self, x: Input, **options: Unpack[Options]) -> Out:
        """The same values, through which no derivative passes."""
        return self._apply("stop_gradient", {"x": x}, **options)

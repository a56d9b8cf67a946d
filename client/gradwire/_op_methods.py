"""A typed method for each op."""

# `make generate` writes this file from the records in app/ops.

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar, Unpack

from numpy.typing import DTypeLike

from gradwire._op_types import Axes, Input, Options, Size, Sparse
from gradwire._sparse import spread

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
        indices: Input | Sparse,
        values: Input | None = None,
        shape: Input | None = None,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """Softmax over the stored entries of a COO tensor."""
        return self._apply(
            "sparse_softmax",
            spread("sparse_softmax", {"indices": indices, "values": values, "shape": shape}),
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_log_softmax(
        self,
        indices: Input | Sparse,
        values: Input | None = None,
        shape: Input | None = None,
        *,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        **options: Unpack[Options],
    ) -> Out:
        """Log-softmax over the stored entries of a COO tensor."""
        return self._apply(
            "sparse_log_softmax",
            spread("sparse_log_softmax", {"indices": indices, "values": values, "shape": shape}),
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_softmax_backward(
        self,
        indices: Input | Sparse,
        out: Input | None = None,
        shape: Input | None = None,
        grad_out: Input | None = None,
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
            spread(
                "sparse_softmax_backward",
                {
                    "indices": indices,
                    "out": out,
                    "shape": shape,
                    "grad_out": grad_out,
                    "grad_out_indices": grad_out_indices,
                },
            ),
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_log_softmax_backward(
        self,
        indices: Input | Sparse,
        out: Input | None = None,
        shape: Input | None = None,
        grad_out: Input | None = None,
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
            spread(
                "sparse_log_softmax_backward",
                {
                    "indices": indices,
                    "out": out,
                    "shape": shape,
                    "grad_out": grad_out,
                    "grad_out_indices": grad_out_indices,
                },
            ),
            axis=axis,
            dtype=dtype,
            masked=masked,
            **options,
        )

    def sparse_matmul(
        self,
        indices: Input | Sparse,
        values: Input | None = None,
        shape: Input | None = None,
        x: Input | None = None,
        *,
        reduce: Literal["sum", "mean", "max", "min", "add", "amax", "amin"] = "sum",
        **options: Unpack[Options],
    ) -> Out:
        """A sparse COO matrix times a dense one."""
        return self._apply(
            "sparse_matmul",
            spread("sparse_matmul", {"indices": indices, "values": values, "shape": shape, "x": x}),
            reduce=reduce,
            **options,
        )

    def sampled_matmul(
        self, indices: Input | Sparse, a: Input, b: Input, **options: Unpack[Options]
    ) -> Out:
        """The entries of `a @ b` at `indices`, without making the others."""
        return self._apply(
            "sampled_matmul",
            spread("sampled_matmul", {"indices": indices, "a": a, "b": b}),
            **options,
        )

    def segment_softmax(
        self,
        x: Input,
        segment_ids: Input | None = None,
        *,
        offsets: Input | None = None,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Softmax over the rows of each segment."""
        return self._apply(
            "segment_softmax",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            dtype=dtype,
            masked=masked,
            ignore_index=ignore_index,
            **options,
        )

    def segment_log_softmax(
        self,
        x: Input,
        segment_ids: Input | None = None,
        *,
        offsets: Input | None = None,
        dtype: DTypeLike | None = None,
        masked: Literal["nan", "zero"] = "nan",
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Log-softmax over the rows of each segment."""
        return self._apply(
            "segment_log_softmax",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            dtype=dtype,
            masked=masked,
            ignore_index=ignore_index,
            **options,
        )

    def segment_reduce(
        self,
        x: Input,
        segment_ids: Input | None = None,
        *,
        offsets: Input | None = None,
        reduce: Literal[
            "sum",
            "mean",
            "max",
            "min",
            "prod",
            "logsumexp",
            "var",
            "std",
            "add",
            "amax",
            "amin",
            "mul",
        ] = "sum",
        num_segments: Size | None = None,
        ties: Literal["split", "all", "first"] = "split",
        correction: float = 0.0,
        compact: bool = False,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Pool the rows of each segment."""
        return self._apply(
            "segment_reduce",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            reduce=reduce,
            num_segments=num_segments,
            ties=ties,
            correction=correction,
            compact=compact,
            ignore_index=ignore_index,
            **options,
        )

    def segment_argmax(
        self,
        x: Input,
        segment_ids: Input | None = None,
        *,
        offsets: Input | None = None,
        num_segments: Size | None = None,
        compact: bool = False,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The number of the first row with each segment's maximum, or -1 if it is empty."""
        return self._apply(
            "segment_argmax",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            num_segments=num_segments,
            compact=compact,
            ignore_index=ignore_index,
            **options,
        )

    def segment_argmin(
        self,
        x: Input,
        segment_ids: Input | None = None,
        *,
        offsets: Input | None = None,
        num_segments: Size | None = None,
        compact: bool = False,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The number of the first row with each segment's minimum, or -1 if it is empty."""
        return self._apply(
            "segment_argmin",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            num_segments=num_segments,
            compact=compact,
            ignore_index=ignore_index,
            **options,
        )

    def segment_topk(
        self,
        x: Input,
        segment_ids: Input | None = None,
        k: Size | None = None,
        *,
        offsets: Input | None = None,
        num_segments: Size | None = None,
        compact: bool = False,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The `k` largest values of each segment, largest first, and their rows as `out_index`."""
        return self._apply(
            "segment_topk",
            {"x": x, "segment_ids": segment_ids, "offsets": offsets},
            k=k,
            num_segments=num_segments,
            compact=compact,
            ignore_index=ignore_index,
            **options,
        )

    def segment_matmul(
        self,
        x: Input,
        segment_ids: Input | None = None,
        weight: Input | None = None,
        *,
        offsets: Input | None = None,
        ignore_index: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Multiply each row by its segment's matrix: `x[i] @ weight[segment_ids[i]]`."""
        return self._apply(
            "segment_matmul",
            {"x": x, "segment_ids": segment_ids, "weight": weight, "offsets": offsets},
            ignore_index=ignore_index,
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

    def getitem(
        self,
        x: Input,
        index: Input | None = None,
        *,
        key: str = "*",
        bounds: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """`x[key]`, as in NumPy: integers, slices, `None`, `...`, index tensors and masks."""
        return self._apply("getitem", {"x": x, "index": index}, key=key, bounds=bounds, **options)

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

    def einsum(
        self,
        a: Input,
        b: Input | None = None,
        equation: str | Input | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Products and sums over axes that an equation names, as `numpy.einsum`."""
        return self._apply("einsum", {"a": a, "b": b}, equation=equation, **options)

    def add(self, a: Input, b: Input, *, alpha: float = 1.0, **options: Unpack[Options]) -> Out:
        """`a + alpha * b`, with broadcasting."""
        return self._apply("add", {"a": a, "b": b}, alpha=alpha, **options)

    def subtract(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a - b`, with broadcasting."""
        return self._apply("subtract", {"a": a, "b": b}, **options)

    def multiply(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a * b`, with broadcasting."""
        return self._apply("multiply", {"a": a, "b": b}, **options)

    def divide(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a / b` in floats, with broadcasting."""
        return self._apply("divide", {"a": a, "b": b}, **options)

    def floor_divide(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a / b` rounded down, as Python's `//`, with broadcasting."""
        return self._apply("floor_divide", {"a": a, "b": b}, **options)

    def remainder(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """What `floor_divide` leaves, as Python's `%`: it has the sign of `b`."""
        return self._apply("remainder", {"a": a, "b": b}, **options)

    def pow(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a` to the power `b`, with broadcasting. Integers wrap, and take no negative power."""
        return self._apply("pow", {"a": a, "b": b}, **options)

    def maximum(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """The greater of `a` and `b`, with broadcasting. NaN wins, and ties share the gradient."""
        return self._apply("maximum", {"a": a, "b": b}, **options)

    def minimum(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """The lesser of `a` and `b`, with broadcasting. NaN wins, and ties share the gradient."""
        return self._apply("minimum", {"a": a, "b": b}, **options)

    def clip(
        self,
        x: Input,
        min: float | None = None,
        max: float | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """`x`, raised to `min` and then lowered to `max`. At a bound the gradient still passes."""
        return self._apply("clip", {"x": x}, min=min, max=max, **options)

    def negative(self, x: Input, **options: Unpack[Options]) -> Out:
        """`-x`."""
        return self._apply("negative", {"x": x}, **options)

    def abs(self, x: Input, **options: Unpack[Options]) -> Out:
        """The absolute value. Its gradient at 0 is 0."""
        return self._apply("abs", {"x": x}, **options)

    def sign(self, x: Input, **options: Unpack[Options]) -> Out:
        """-1, 0 or 1. NaN stays NaN."""
        return self._apply("sign", {"x": x}, **options)

    def floor(self, x: Input, **options: Unpack[Options]) -> Out:
        """The greatest whole number that is not above `x`."""
        return self._apply("floor", {"x": x}, **options)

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

    def gelu(
        self, x: Input, *, approximate: Literal["none", "tanh"] = "none", **options: Unpack[Options]
    ) -> Out:
        """`x` times the standard normal distribution function at `x`."""
        return self._apply("gelu", {"x": x}, approximate=approximate, **options)

    def silu(self, x: Input, **options: Unpack[Options]) -> Out:
        """`x * sigmoid(x)`."""
        return self._apply("silu", {"x": x}, **options)

    def softplus(self, x: Input, **options: Unpack[Options]) -> Out:
        """`log(1 + exp(x))`."""
        return self._apply("softplus", {"x": x}, **options)

    def erf(self, x: Input, **options: Unpack[Options]) -> Out:
        """The error function."""
        return self._apply("erf", {"x": x}, **options)

    def sin(self, x: Input, **options: Unpack[Options]) -> Out:
        """The sine of an angle in radians."""
        return self._apply("sin", {"x": x}, **options)

    def cos(self, x: Input, **options: Unpack[Options]) -> Out:
        """The cosine of an angle in radians."""
        return self._apply("cos", {"x": x}, **options)

    def expm1(self, x: Input, **options: Unpack[Options]) -> Out:
        """`exp(x) - 1`, accurate near 0."""
        return self._apply("expm1", {"x": x}, **options)

    def log1p(self, x: Input, **options: Unpack[Options]) -> Out:
        """`log(1 + x)`, accurate near 0."""
        return self._apply("log1p", {"x": x}, **options)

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

    def equal(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a == b`, with broadcasting."""
        return self._apply("equal", {"a": a, "b": b}, **options)

    def not_equal(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a != b`, with broadcasting."""
        return self._apply("not_equal", {"a": a, "b": b}, **options)

    def less(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a < b`, with broadcasting."""
        return self._apply("less", {"a": a, "b": b}, **options)

    def less_equal(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a <= b`, with broadcasting."""
        return self._apply("less_equal", {"a": a, "b": b}, **options)

    def greater(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a > b`, with broadcasting."""
        return self._apply("greater", {"a": a, "b": b}, **options)

    def greater_equal(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a >= b`, with broadcasting."""
        return self._apply("greater_equal", {"a": a, "b": b}, **options)

    def logical_and(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """Whether neither `a` nor `b` is 0, with broadcasting."""
        return self._apply("logical_and", {"a": a, "b": b}, **options)

    def logical_or(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """Whether `a` or `b` is not 0, with broadcasting."""
        return self._apply("logical_or", {"a": a, "b": b}, **options)

    def logical_not(self, x: Input, **options: Unpack[Options]) -> Out:
        """Whether `x` is 0."""
        return self._apply("logical_not", {"x": x}, **options)

    def isnan(self, x: Input, **options: Unpack[Options]) -> Out:
        """Whether `x` is NaN."""
        return self._apply("isnan", {"x": x}, **options)

    def isfinite(self, x: Input, **options: Unpack[Options]) -> Out:
        """Whether `x` is neither infinite nor NaN."""
        return self._apply("isfinite", {"x": x}, **options)

    def bitwise_and(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a & b`, with broadcasting."""
        return self._apply("bitwise_and", {"a": a, "b": b}, **options)

    def bitwise_or(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a | b`, with broadcasting."""
        return self._apply("bitwise_or", {"a": a, "b": b}, **options)

    def bitwise_xor(self, a: Input, b: Input, **options: Unpack[Options]) -> Out:
        """`a ^ b`, with broadcasting."""
        return self._apply("bitwise_xor", {"a": a, "b": b}, **options)

    def bitwise_invert(self, x: Input, **options: Unpack[Options]) -> Out:
        """`~x`."""
        return self._apply("bitwise_invert", {"x": x}, **options)

    def sum(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The sum over axes. Integers wrap, and bool is counted as int64."""
        return self._apply("sum", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def mean(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The mean over axes. Integers round down, and bool gives float64."""
        return self._apply("mean", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def max(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The greatest value over axes. NaN wins, and ties share the gradient."""
        return self._apply("max", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def min(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The least value over axes. NaN wins, and ties share the gradient."""
        return self._apply("min", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def argmax(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The place of the first greatest value. Several axes count as one, in row-major order."""
        return self._apply("argmax", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def argmin(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The place of the first least value. Several axes count as one, in row-major order."""
        return self._apply("argmin", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def any(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Whether some value over axes is not 0."""
        return self._apply("any", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def all(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Whether no value over axes is 0."""
        return self._apply("all", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options)

    def cumsum(self, x: Input, *, axis: int | None = None, **options: Unpack[Options]) -> Out:
        """The running sum along an axis. Integers wrap, and bool is counted as int64."""
        return self._apply("cumsum", {"x": x}, axis=axis, **options)

    def var(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        correction: float = 0.0,
        **options: Unpack[Options],
    ) -> Out:
        """The variance over axes."""
        return self._apply(
            "var",
            {"x": x},
            axes=axes,
            keepdims=keepdims,
            axis=axis,
            correction=correction,
            **options,
        )

    def std(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        correction: float = 0.0,
        **options: Unpack[Options],
    ) -> Out:
        """The standard deviation over axes. For equal values it is 0, and so is its gradient."""
        return self._apply(
            "std",
            {"x": x},
            axes=axes,
            keepdims=keepdims,
            axis=axis,
            correction=correction,
            **options,
        )

    def logsumexp(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """`log(sum(exp(x)))` over axes, without overflow. `-inf` is a mask."""
        return self._apply(
            "logsumexp", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, **options
        )

    def vector_norm(
        self,
        x: Input,
        axes: Axes | None = None,
        *,
        keepdims: bool = False,
        axis: Axes | None = None,
        ord: float = 2,
        **options: Unpack[Options],
    ) -> Out:
        """The length over axes. Its gradient at 0 is 0."""
        return self._apply(
            "vector_norm", {"x": x}, axes=axes, keepdims=keepdims, axis=axis, ord=ord, **options
        )

    def reshape(self, x: Input, shape: Axes, **options: Unpack[Options]) -> Out:
        """The same elements, in row-major order, in another shape."""
        return self._apply("reshape", {"x": x}, shape=shape, **options)

    def transpose(self, x: Input, axes: Axes | None = None, **options: Unpack[Options]) -> Out:
        """Put the axes in another order."""
        return self._apply("transpose", {"x": x}, axes=axes, **options)

    def concat(
        self,
        a: Input | Sequence[Input] | None = None,
        b: Input | None = None,
        *,
        axis: int = 0,
        **options: Unpack[Options],
    ) -> Out:
        """Join tensors along an axis: `a` and `b`, or any number as `x.0`, `x.1` and so on."""
        return self._apply("concat", {"a": a, "b": b}, axis=axis, **options)

    def stack(self, x: Sequence[Input], axis: int = 0, **options: Unpack[Options]) -> Out:
        """Join tensors of one shape, `x.0`, `x.1` and so on, along a new axis."""
        return self._apply(
            "stack", {f"x.{number}": part for number, part in enumerate(x)}, axis=axis, **options
        )

    def slice(
        self,
        x: Input,
        start: Size | None = None,
        stop: Size | None = None,
        step: int = 1,
        *,
        axis: int = 0,
        **options: Unpack[Options],
    ) -> Out:
        """`x[start:stop:step]` along an axis, as in Python."""
        return self._apply(
            "slice", {"x": x}, axis=axis, start=start, stop=stop, step=step, **options
        )

    def broadcast_to(self, x: Input, shape: Axes, **options: Unpack[Options]) -> Out:
        """Repeat along new first axes and along axes of size 1."""
        return self._apply("broadcast_to", {"x": x}, shape=shape, **options)

    def cast(self, x: Input, dtype: DTypeLike, **options: Unpack[Options]) -> Out:
        """Convert to another dtype. To an integer, floats are cut toward 0 and clamped; NaN is
        0."""
        return self._apply("cast", {"x": x}, dtype=dtype, **options)

    def stop_gradient(self, x: Input, **options: Unpack[Options]) -> Out:
        """The same values, through which no derivative passes."""
        return self._apply("stop_gradient", {"x": x}, **options)

    def size(self, x: Input, *, axis: int | None = None, **options: Unpack[Options]) -> Out:
        """The size of an axis. In a program it serves as a number, and as `@name` in a
        parameter."""
        return self._apply("size", {"x": x}, axis=axis, **options)

    def arange(
        self,
        start: float | Size | None = None,
        stop: float | Size | None = None,
        step: float = 1,
        *,
        dtype: DTypeLike | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """The numbers from `start` to before `stop`, a `step` apart."""
        return self._apply("arange", {}, start=start, stop=stop, step=step, dtype=dtype, **options)

    def full(
        self,
        shape: Axes,
        value: float,
        *,
        dtype: DTypeLike | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """A tensor whose elements all have one value."""
        return self._apply("full", {}, shape=shape, value=value, dtype=dtype, **options)

    def nonzero(self, x: Input, **options: Unpack[Options]) -> Out:
        """The places of the elements that are not 0, as `numpy.nonzero`: one row for each axis."""
        return self._apply("nonzero", {"x": x}, **options)

    def layer_norm(
        self,
        x: Input,
        weight: Input | None = None,
        bias: Input | None = None,
        *,
        eps: float = 1e-05,
        axis: int | None = None,
        **options: Unpack[Options],
    ) -> Out:
        """Bring the last axes to mean 0 and variance 1, then apply `weight` and add `bias`."""
        return self._apply(
            "layer_norm", {"x": x, "weight": weight, "bias": bias}, eps=eps, axis=axis, **options
        )

    def cross_entropy(
        self, x: Input, labels: Input, *, ignore_index: int = -100, **options: Unpack[Options]
    ) -> Out:
        """For each row of scores, minus the log-softmax at its label."""
        return self._apply(
            "cross_entropy", {"x": x, "labels": labels}, ignore_index=ignore_index, **options
        )

    def binary_cross_entropy(self, x: Input, labels: Input, **options: Unpack[Options]) -> Out:
        """For each logit, the loss `-labels * log(sigmoid(x)) - (1 - labels) *
        log(sigmoid(-x))`."""
        return self._apply("binary_cross_entropy", {"x": x, "labels": labels}, **options)

    def check(self, x: Input, condition: Input, **options: Unpack[Options]) -> Out:
        """The same values, in a call that fails unless all of `condition` is true."""
        return self._apply("check", {"x": x, "condition": condition}, **options)

    def saved(self, x: Input, value: Input, **options: Unpack[Options]) -> Out:
        """`value`, with the gradient going to `x`, which need then not be computed again."""
        return self._apply("saved", {"x": x, "value": value}, **options)

    def uniform(
        self,
        shape: Axes,
        *,
        seed: int = 0,
        dtype: DTypeLike = "float64",
        **options: Unpack[Options],
    ) -> Out:
        """Random numbers from 0 to below 1."""
        return self._apply("uniform", {}, shape=shape, seed=seed, dtype=dtype, **options)

"""Layer norm and the usual losses."""

import math

import numpy as np

from app.errors import Code, Problem
from app.graph.core import Kind, Primitive, Value, with_gradient
from app.graph.indexing import Along, gather
from app.graph.indices import as_int64, first_where
from app.graph.layout import flattened
from app.graph.reductions import as_rows, centered, root_of_squares, squares
from app.graph.sizes import differ
from app.graph.softmax import Variant, softmax
from app.graph.totals import total
from app.kernels.interface import Backend
from app.ops.checks import axis_of, wrong_shape
from app.ops.record import Example, Input, Op, Parameter, Results, Role, Setting, with_rows
from app.tensors import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, Array


def _layer_norm(
    x: Value, eps: Setting, axis: int | None, weight: Value | None = None, bias: Value | None = None
) -> Results:
    if not x.rank:
        raise wrong_shape("x", (), "it needs an axis to be normalised along")
    given = {n: each for n, each in (("weight", weight), ("bias", bias)) if each is not None}
    if axis is None:
        axis = -min(max([1, *(each.rank for each in given.values())]), x.rank)
    axes = range(axis_of(axis, x.rank, "x"), x.rank)
    for name, each in given.items():
        if each.rank and differ(each.shape, last := x.shape[axes[0] :]):
            raise wrong_shape(name, each.shape, f"the axes of x that are normalised have {last}")
    out = _normalised(as_rows(x, axes[0]).widened(), eps.value(FLOAT64))
    out = out if weight is None else out * flattened(weight).widened()
    out = out if bias is None else out + flattened(bias).widened()
    return with_rows(out.narrowed(x.dtype).reshape(x.shape), "x")


def _normalised(x: Value, eps: Value) -> Value:
    axes = [1]
    distances, count = centered(x, axes), x.graph.number(x.shape[1], FLOAT64)
    if x.dtype == FLOAT32:
        spread = (squares(distances, axes) / count + eps).apply("sqrt")
    else:
        # Where its square would overflow, eps is nothing beside it.
        root = root_of_squares(distances, axes, count)
        spread = ((root > 1e150) | eps.equals(0)).select(root, (root * root + eps).apply("sqrt"))

    def slope_of_scale(g: Value, scale: Value) -> Value:
        return distances * scale * (g * scale * scale / -count.astype(x.dtype))

    scale = with_gradient((1 / spread).astype(x.dtype), x, slope_of_scale)

    def rule(g: Value, y: Value) -> Value:
        return (g - total(g, axes, mean=True) - y * total(g * y, axes, mean=True)) * scale

    return with_gradient(distances * scale, x, rule)


def _checked_labels(backend: Backend, labels: Array, classes: int, ignore: int) -> Array:
    """As int64."""
    wide = as_int64(backend, labels)
    least, greatest = backend.bounds(wide) if labels.size else (0, -1)
    if least < 0 or greatest >= classes:
        found = backend.fetch(labels)
        if (bad := np.asarray(((found < 0) | (found >= classes)) & (found != ignore))).any():
            detail = f"{first_where('labels', found, bad)}, but x has {classes} classes"
            detail += f" and ignore_index is {ignore}"
            raise Problem(Code.INDEX_OUT_OF_RANGE, detail, "labels")
    return wide


_CHECKED_LABELS = Primitive("checked_labels", _checked_labels, kind=Kind.RETURNS)


def _cross_entropy(x: Value, labels: Value, ignore_index: int) -> Results:
    if not x.rank or x.shape[-1] == 0:
        raise wrong_shape("x", x.shape, "it needs a last axis with a score for each class")
    rows, classes, axis = x.shape[:-1], x.shape[-1], x.rank - 1
    if differ(labels.shape, rows):
        needed = f"x, of shape {x.shape}, needs one for each row: {rows}"
        raise wrong_shape("labels", labels.shape, needed)
    labels = x.graph.add(
        _CHECKED_LABELS, (labels,), INT64, rows, classes=classes, ignore=ignore_index
    ).reshape((*rows, 1))
    counts, wide = ~labels.equals(ignore_index), x.widened()
    # An ignored row may hold anything, and no derivative of any order may bring that back.
    scores = with_gradient(wide, wide, lambda g, y: counts.select(g, 0))
    logs = softmax(scores, None, Variant(True, False, axis))
    picked = gather(logs, counts.select(labels, 0), Along(axis, by_slices=False))

    def rule(g: Value, loss: Value) -> Value:
        # A probability near 1 has lost the digits of its distance from 1, but the loss has them.
        is_label = x.graph.positions((classes,), INT64).equals(labels)
        probabilities = softmax(scores, None, Variant(False, False, axis))
        slopes = is_label.select((-loss).apply("expm1"), probabilities)
        return counts.select(slopes, 0) * counts.select(g, 0)

    loss = with_gradient(counts.select(0 - picked, 0), scores, rule)
    return with_rows(loss.reshape(rows).narrowed(x.dtype), "x", "labels")


def _binary_cross_entropy(x: Value, labels: Value) -> Value:
    """Each side of 0 has a formula that is right on its own, so all derivatives at 0 are too."""
    positive = x > 0
    weight = positive.select(1 - labels, -labels)
    sure = weight.equals(0) & abs(x).equals(math.inf)
    return positive.select(-x, x).apply("softplus") + weight * sure.select(0, x)


OPS = (
    Op(
        "layer_norm",
        "Bring the last axes to mean 0 and variance 1, then apply `weight` and add `bias`.",
        inputs=(
            Input("x", "The values.", FLOATS),
            Input("weight", "A factor for each normalised place.", FLOATS, required=False),
            Input("bias", "A term for each normalised place.", FLOATS, required=False),
        ),
        parameters=(
            Parameter(
                "eps",
                "It is added to the variance.",
                "number",
                1e-5,
                bounds=(0, 1e30),
                at_runtime=True,
            ),
            Parameter(
                "axis",
                "The first normalised axis. By default they are those of `weight`, or the last.",
                "integer",
            ),
        ),
        define=_layer_norm,
        example=Example({"eps": 0}, {"x": [[1, 5]], "weight": [2, 3]}, {"out": [[-2, 3]]}),
    ),
    Op(
        "cross_entropy",
        "For each row of scores, minus the log-softmax at its label.",
        inputs=(
            Input("x", "The scores, with the classes on the last axis. `-inf` is a mask.", FLOATS),
            Input("labels", "The class of each row, from 0.", INTEGERS, Role.INDEX),
        ),
        parameters=(
            Parameter(
                "ignore_index", "A label whose rows have loss and gradient 0.", "integer", -100
            ),
        ),
        define=_cross_entropy,
        example=Example(
            {},
            {"x": [[0, 0], [1, 2]], "labels": [1, -100], "grad_out": 1},
            {"out": [0.6931471805599453, 0], "grad_x": [[0.5, -0.5], [0, 0]]},
        ),
    ),
    Op(
        "binary_cross_entropy",
        "For each logit, the loss `-labels * log(sigmoid(x)) - (1 - labels) * log(sigmoid(-x))`.",
        inputs=(
            Input("x", "The logits.", FLOATS),
            Input("labels", "The probability of class 1, usually 0 or 1.", FLOATS),
        ),
        parameters=(),
        define=_binary_cross_entropy,
        elementwise=True,
        example=Example({}, {"x": [0, 200], "labels": [1, 0]}, {"out": [0.6931471805599453, 200]}),
    ),
)

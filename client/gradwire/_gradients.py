"""Gradients inside a trace."""

from collections.abc import Mapping
from typing import Any

from gradwire._errors import TraceError
from gradwire._op_types import Input
from gradwire._steps import active, source_of
from gradwire._traced import Traced


def grad(of: Input, wrt: Any, grad_out: Input = 1) -> Any:
    """The gradient of `of` with respect to a tensor, or to each in a list, tuple or dict.

    The result has the form of `wrt`, and can be differentiated again. `grad_out` has the shape of
    `of` or is one number: the default gives the gradient of the sum.
    """
    if isinstance(wrt, Mapping):
        return {key: grad(of, each, grad_out) for key, each in wrt.items()}
    if isinstance(wrt, list | tuple):
        gradients = [grad(of, each, grad_out) for each in wrt]
        return gradients if isinstance(wrt, list) else tuple(gradients)
    recording = active("grad")
    if not isinstance(of, Traced):
        raise TraceError(f"grad takes one traced tensor as of, and not a {type(of).__name__}")
    if isinstance(wrt, Traced) and recording.place_of(wrt._name) > recording.place_of(of._name):
        raise TraceError(
            f"{wrt._name} was made after {of._name}, so the gradient could only be 0: an "
            "expression such as x[0] is a new step each time, so name it once and use that"
        )
    return gradient_step(of, wrt, grad_out)


def gradient_step(of: Input, wrt: Input, grad_out: Input = 1) -> Traced:
    recording = active("grad")
    if not isinstance(wrt, Traced) and recording.captured_as(wrt) is None:
        raise TraceError(f"wrt is a {type(wrt).__name__} that no step of this trace has read")
    given = {"of": of, "wrt": wrt, "grad_out": grad_out}
    sources = {name: source_of(recording, name, value) for name, value in given.items()}
    return Traced(recording, recording.add_step("grad", sources, {}))

"""Random programs with nested gradients. They run on any sizes, here and in PyTorch."""

import numpy as np

from tests.support.graphs import graph

# The sizes of a tensor are letters. The data decides `s`, the number of segments.
_INPUTS = {"x": "nd", "y": "nd", "row": "d", "number": "", "square": "dd", "table": "md"}


def _choices(pick, shapes):
    """Steps that could come next, each with its shape."""
    recent = list(shapes)[-5:]
    a, anything = pick(recent), pick(list(shapes))
    shape = shapes[a]
    like = pick([name for name in shapes if shapes[name] == shape])
    fits = pick([name for name in shapes if shape.endswith(shapes[name])])
    yield from [
        (("add", a, fits, {"alpha": -0.5}), shape), (("multiply", fits, a), shape),
        (("multiply", a, like), shape), (("add", 2, a), shape), (("tanh", a), shape),
        (("elu", a), shape), (("sigmoid", a), shape), (("pow", a, 3), shape),
        (("stop_gradient", a), shape), (("cast", a, {"dtype": "float64"}), shape),
        (("sum", a), ""), (("transpose", a), shape[::-1]),
        (("grad", a, anything), shapes[anything]), (("grad", a, "x"), "nd"),
        (("grad", a, anything, like), shapes[anything]), (("grad", a, like, -2), shape),
    ]  # fmt: skip
    if shape:
        yield ("softmax", a, {"axis": 0}), shape
        yield ("log_softmax", a), shape
        yield ("sum", a, {"axes": [0]}), shape[1:]
    if shape.endswith("d"):
        yield ("matmul", a, "square"), shape
    if shape.startswith("n"):
        yield ("segment_softmax", a, "ids"), shape
        yield ("where", "mask", a, like) if len(shape) == 1 else ("relu", a), shape
        for reduce in ("sum", "mean"):
            yield ("segment_reduce", a, "ids", {"reduce": reduce}), "s" + shape[1:]
        yield ("segment_reduce", a, "index", {"num_segments": "$m"}), "m" + shape[1:]
    if shape == "nd":
        for reduce in ("sum", "prod"):
            yield ("scatter", "table", "index", a, {"reduce": reduce}), "md"
    if shape.startswith(("s", "m")):
        yield from [(("take", a, "ids" if shape[0] == "s" else "index"), "n" + shape[1:])] * 3


class RandomProgram:
    def __init__(self, seed):
        self._rng = rng = np.random.default_rng(seed)

        def pick(options):
            return options[rng.integers(len(options))]

        self._shapes, self.steps = dict(reversed(_INPUTS.items())), {}
        for number in range(rng.integers(2, 14)):
            name = f"s{number}"
            self.steps[name], self._shapes[name] = pick(list(_choices(pick, self._shapes)))
        self.outputs = {"out": name, "other": pick(list(self._shapes))}
        self.program = graph(" ".join([*_INPUTS, "ids index mask"]), self.outputs, **self.steps)

    def tensors(self, n=6, d=4, m=5, s=3):
        """With gradients for the outputs, and tangents for some of those and of the inputs."""
        rng, sizes = self._rng, {"n": n, "d": d, "m": m, "s": s if n else 0}
        letters = _INPUTS | {f"grad_{name}": self._shapes[of] for name, of in self.outputs.items()}
        letters |= {f"tangent_{name}": letters[name] for name in ("x", "row", "table", "grad_out")}
        return {
            "ids": rng.permutation(np.append(rng.integers(0, s, n), s - 1)[1:]),
            "index": rng.integers(0, m, n),
            "mask": rng.random(n) < 0.5,
            **{k: rng.uniform(-1, 1, [sizes[c] for c in shape]) for k, shape in letters.items()},
        }

    def in_pytorch(self, tensors):
        """All the results of a call."""
        import torch

        given = {
            name: torch.tensor(array, requires_grad=array.dtype == float)
            for name, array in tensors.items()
        }
        values = dict(given)
        for name, (op, *rest) in self.steps.items():
            params = rest.pop() if isinstance(rest[-1], dict) else {}
            operands = [values[each] if isinstance(each, str) else each for each in rest]
            # Each step is a tensor of its own, with a gradient of its own.
            made = _in_pytorch(torch, op, params, len(given["table"]), *operands).clone()
            values[name] = made.requires_grad_()
        results = {name: values[of] for name, of in self.outputs.items()}
        loss = sum((value * given[f"grad_{name}"]).sum() for name, value in results.items())
        results |= {f"grad_{name}": _gradient(torch, loss, given[name]) for name in _INPUTS}
        moving = [name for name in given if f"tangent_{name}" in given]
        for name, value in list(results.items()):
            seed = torch.zeros_like(value, requires_grad=True)
            slope = sum(
                (_gradient(torch, value, given[each], seed) * given[f"tangent_{each}"]).sum()
                for each in moving
            )
            results[f"tangent_{name}"] = _gradient(torch, slope, seed)
        return {name: value.detach().numpy() for name, value in results.items()}


def _gradient(torch, of, wrt, seed=1):
    return torch.autograd.grad(
        of, wrt, seed * torch.ones_like(of), create_graph=True, materialize_grads=True
    )[0]


def _in_pytorch(torch, op, params, m, a, *rest):
    def pooled(x, ids, count=None):
        count = count or (int(ids.max()) + 1 if len(ids) else 0)
        return x.new_zeros(count, *x.shape[1:]).index_add(0, ids, x)

    match op, params.get("reduce"):
        case "grad", _:
            return _gradient(torch, a, *rest)
        case "add", _:
            return a + params.get("alpha", 1) * rest[0]
        case "elu", _:
            return torch.nn.functional.elu(a)
        case "stop_gradient", _:
            return a.detach()
        case "cast", _:
            return a
        case "sum", _:
            return a.sum(params.get("axes"))
        case "transpose", _:
            return a.t()
        case "softmax" | "log_softmax", _:
            return getattr(a, op)(params.get("axis", -1))
        case "take", _:
            return a[rest[0]]
        case "segment_softmax", _:
            powers = (a - a.detach().sum() / max(a.numel(), 1)).exp()
            return powers / pooled(powers, rest[0])[rest[0]]
        case "segment_reduce", "mean":
            return pooled(a, *rest) / pooled(torch.ones_like(a), *rest).clamp(min=1)
        case "segment_reduce", _:
            return pooled(a, *rest, m if "num_segments" in params else None)
        case "scatter", "sum":
            return a.index_add(0, *rest)
        case "scatter", "prod":
            for place, row in zip(*rest, strict=True):
                a = a * torch.where((torch.arange(m) == place)[:, None], row, 1)
            return a
    return getattr(torch, op)(a, *rest)


def assert_same(found, expected, label):
    assert set(found) == set(expected), label
    for name, value in expected.items():
        assert found[name].shape == value.shape, (name, label)
        bound = 1e-10 * max(1, abs(value).max(initial=0))
        np.testing.assert_allclose(found[name], value, 0, bound, False, f"{name} of {label}")

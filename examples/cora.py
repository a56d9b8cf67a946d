"""Trains a two-layer graph attention network on Cora, wholly through a gradwire server.

The graph, the weights, their gradients and Adam's state stay on the server. Each epoch is three
calls with next to no body. The model and its settings are those of Veličković et al. (ICLR 2018).
"""

import argparse
import sys
import time
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import gradwire
from gradwire import ops

HEADS, HIDDEN = 8, 8
DROPOUT, RATE, DECAY = 0.6, 0.005, 5e-4
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
ARRAYS = ("features", "labels", "source", "target", "train", "validation", "test")

# Arrays, their handles on the server, or their stand-ins in a trace.
Tensors = Mapping[str, Any]


class Epoch(NamedTuple):
    train_loss: float
    validation_loss: float
    validation_accuracy: float


def attend(x: Any, graph: Tensors, w: Tensors, layer: int, nodes: int, p: float, seed: int) -> Any:
    h = ops.tensordot(ops.dropout(x, p=p, seed=seed), w[f"project{layer}"], 1)
    sent = (h * w[f"source{layer}"]).sum(-1, keepdims=True)
    received = (h * w[f"target{layer}"]).sum(-1, keepdims=True)
    scores = ops.leaky_relu(sent[graph["source"]] + received[graph["target"]], slope=0.2)
    weights = ops.dropout(ops.segment_softmax(scores, graph["target"]), p=p, seed=seed)
    # The server fuses the gather, the product and the sum.
    messages = weights * ops.dropout(h, p=p, seed=seed)[graph["source"]]
    return ops.segment_reduce(messages, graph["target"], num_segments=nodes) + w[f"bias{layer}"]


def predict(graph: Tensors, w: Tensors, *, nodes: int, p: float = 0, seed: int = 0) -> Any:
    hidden = ops.elu(attend(graph["features"], graph, w, 1, nodes, p, seed)).reshape(nodes, -1)
    return ops.log_softmax(attend(hidden, graph, w, 2, nodes, p, seed).reshape(nodes, -1))


def loss(graph: Tensors, w: Tensors, *, nodes: int, seed: int) -> Any:
    log_p = predict(graph, w, nodes=nodes, p=DROPOUT, seed=seed)
    return -ops.gather(log_p, graph["labels"], axis=1)[graph["train"]].mean()


def adam(w: Tensors, grad: Tensors, mean: Tensors, square: Tensors, *, step_size: float) -> Any:
    new: dict[str, dict[str, Any]] = {"w": {}, "mean": {}, "square": {}}
    for name in w:
        g = grad[name] + DECAY * w[name]
        m = new["mean"][name] = BETA_1 * mean[name] + (1 - BETA_1) * g
        v = new["square"][name] = BETA_2 * square[name] + (1 - BETA_2) * g * g
        new["w"][name] = w[name] - step_size * m / (ops.sqrt(v) + EPSILON)
    return new


def graph_of(data: Tensors) -> Tensors:
    """With features that sum to 1, and a loop at each node."""
    features, loops = data["features"].astype(np.float32), np.arange(len(data["labels"]))
    return {
        "features": features / np.maximum(features.sum(axis=1, keepdims=True), 1),
        "source": np.concatenate([data["source"], loops]),
        "target": np.concatenate([data["target"], loops]),
        "labels": data["labels"][:, None],
        "train": data["train"],
    }


def initial_weights(features: int, classes: int, rng: np.random.Generator) -> Tensors:
    def glorot(shape: tuple[int, ...], fans: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) * np.sqrt(6 / fans)).astype(np.float32)

    weights = {}
    for layer, (width, heads, depth) in enumerate(
        [(features, HEADS, HIDDEN), (HEADS * HIDDEN, 1, classes)], 1
    ):
        weights[f"project{layer}"] = glorot((width, heads, depth), width + depth)
        weights[f"source{layer}"] = glorot((heads, depth), depth + 1)
        weights[f"target{layer}"] = glorot((heads, depth), depth + 1)
        weights[f"bias{layer}"] = np.zeros((heads, depth), np.float32)
    return weights


def score(log_p: np.ndarray, data: Tensors, split: str) -> tuple[float, float]:
    """The loss and the accuracy."""
    nodes, labels = data[split], data["labels"][data[split]]
    return float(-log_p[nodes, labels].mean()), float((log_p[nodes].argmax(1) == labels).mean())


def train(
    client: gradwire.Client, data: Tensors, prefix: str, epochs: int, seed: int
) -> tuple[list[Epoch], float]:
    """Gives each epoch, and the test accuracy at the one with the least validation loss."""
    nodes, rng = len(data["labels"]), np.random.default_rng(seed)
    start = initial_weights(data["features"].shape[1], int(data["labels"].max()) + 1, rng)
    zeros = {name: np.zeros_like(value) for name, value in start.items()}
    graph = client.put_all(graph_of(data), prefix=f"{prefix}graph.")
    state = {
        part: client.put_all(arrays, prefix=f"{prefix}{part}.")
        for part, arrays in (("w", start), ("mean", zeros), ("square", zeros))
    }
    model = {"graph": graph, "w": start}
    predicting, losing = (client.trace(each, groups=model) for each in (predict, loss))
    updating = client.trace(adam, groups=dict.fromkeys(("grad", *state), start))

    history: list[Epoch] = []
    for epoch in (bar := trange(1, epochs + 1, unit="epoch")):
        value, grad = losing.value_and_grad(
            graph, state["w"], wrt="w", keep_grad=f"{prefix}grad",
            nodes=nodes, seed=int(rng.integers(1 << 62)),
        )  # fmt: skip
        step_size = RATE * (1 - BETA_2**epoch) ** 0.5 / (1 - BETA_1**epoch)
        updating(**state, grad=grad, step_size=step_size, keep=state)

        log_p = predicting(graph, state["w"], nodes=nodes)
        history.append(Epoch(float(value), *score(log_p, data, "validation")))
        if history[-1].validation_loss <= min(each.validation_loss for each in history):
            best = log_p
        bar.set_postfix(loss=f"{value:.3f}", validation=f"{history[-1].validation_accuracy:.1%}")
    return history, score(best, data, "test")[1]


def plot(history: list[Epoch], accuracy: float, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    epochs, columns = np.arange(1, len(history) + 1), np.array(history).T
    losses.plot(epochs, columns[0], label="training, with dropout", linewidth=0.8)
    losses.plot(epochs, columns[1], label="validation")
    losses.set(xlabel="epoch", ylabel="cross-entropy")
    losses.legend()
    accuracies.plot(epochs, 100 * columns[2], color="C1")
    accuracies.set(xlabel="epoch", ylabel="validation accuracy, %")
    figure.suptitle(f"Graph attention network: {accuracy:.1%} test accuracy")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"an npz file of {', '.join(ARRAYS)}")
    parser.add_argument("--url", help="by default GRADWIRE_URL, or localhost:8000")
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("cora.png"))
    arguments = parser.parse_args()
    if arguments.epochs < 1 or not arguments.plot.parent.is_dir():
        parser.error("--epochs must be 1 or more, and the folder of --plot must exist")
    try:
        with np.load(arguments.data) as file:
            data = {name: file[name] for name in ARRAYS}
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        parser.error(f"{arguments.data} is not an npz file of {', '.join(ARRAYS)}: {error}")

    prefix, started = f"cora-{uuid.uuid4().hex[:8]}.", time.perf_counter()
    with gradwire.Client(arguments.url) as client:
        try:
            history, accuracy = train(client, data, prefix, arguments.epochs, arguments.seed)
        finally:
            for tensor in client.tensors():
                if tensor.name.startswith(prefix):
                    client.tensor(tensor.name).delete()
    seconds = time.perf_counter() - started
    plot(history, accuracy, arguments.plot)
    print(f"test accuracy {accuracy:.1%} after {seconds:.0f} s; the plot is in {arguments.plot}")


if __name__ == "__main__":
    try:
        main()
    except gradwire.Error as error:
        sys.exit(f"cora.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

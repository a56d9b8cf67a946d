"""Trains a small force field on the energies and forces of one molecule, on a gradwire server.

The model passes messages between all pairs of atoms, weighted by functions of their distance, in
the manner of SchNet (Schütt et al., NeurIPS 2017). Forces are the energy's gradient, so training on
them takes a second derivative. Both derivatives and Adam are one program, and a step is one call.
"""

import argparse
import math
import sys
import time
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import gradwire
from gradwire import ops

LAYERS, FEATURES, BASIS = 3, 32, 24
# The basis is Gaussians in the inverse distance, from 0 up to this, in 1/Å.
NEAREST = 1.1
BATCH, RATE, ENERGY_WEIGHT = 8, 0.01, 0.1
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
SPLITS, QUANTITIES = ("train", "test"), ("positions", "energies", "forces")
ARRAYS = ("numbers", *(f"{split}_{quantity}" for split in SPLITS for quantity in QUANTITIES))

# Arrays, their handles on the server, or their stand-ins in a trace.
Tensors = Mapping[str, Any]


def energy(w: Tensors, molecule: Tensors, positions: Any) -> Any:
    """One for each geometry. Inside, the axes are atoms or pairs, geometries, and features."""
    source, target, atoms = molecule["source"], molecule["target"], positions.transpose(1, 0, 2)
    inverse = 1 / ops.vector_norm(atoms[source] - atoms[target], axis=-1, keepdims=True)
    basis = ops.exp(-((inverse * (BASIS / NEAREST) - molecule["centres"]) ** 2) / 2)
    h = w["elements"][molecule["species"]]
    for layer in range(LAYERS):
        messages = (basis @ w[f"filter{layer}"]) * (h @ w[f"send{layer}"])[source]
        received = ops.segment_reduce(messages, target)
        h = h + ops.silu(received @ w[f"mix{layer}"] + w[f"bias{layer}"]) @ w[f"update{layer}"]
    return (ops.silu(h @ w["hidden"]) * w["readout"]).sum((0, 2))


def predict(w: Tensors, molecule: Tensors, positions: Any) -> tuple[Any, Any]:
    energies = energy(w, molecule, positions)
    return energies, -ops.grad(energies, positions)


def step(
    w: Tensors, mean: Tensors, square: Tensors, molecule: Tensors, data: Tensors, batch: Any,
    *, t: int, rate: float,
) -> Any:  # fmt: skip
    energies, forces = predict(w, molecule, data["positions"][batch])
    loss = ((forces - data["forces"][batch]) ** 2).mean()
    loss = loss + ENERGY_WEIGHT * ((energies - data["energies"][batch]) ** 2).mean()
    new: dict[str, Any] = {"loss": loss, "w": {}, "mean": {}, "square": {}}
    for name, g in ops.grad(loss, w).items():
        m = new["mean"][name] = BETA_1 * mean[name] + (1 - BETA_1) * g
        v = new["square"][name] = BETA_2 * square[name] + (1 - BETA_2) * g**2
        spread = ops.sqrt(v / (1 - BETA_2**t)) + EPSILON
        new["w"][name] = w[name] - rate / (1 - BETA_1**t) * m / spread
    return new


def molecule_of(numbers: np.ndarray, dtype: str) -> Tensors:
    target, source = np.nonzero(~np.eye(len(numbers), dtype=bool))
    species = np.unique(numbers, return_inverse=True)[1]
    centres = np.arange(BASIS, dtype=dtype)
    return {"source": source, "target": target, "species": species, "centres": centres}


def split_of(data: Tensors, split: str, dtype: str) -> Tensors:
    """Energies lose their mean first, as float32 has too few digits for the whole of them."""
    arrays = {quantity: data[f"{split}_{quantity}"] for quantity in QUANTITIES}
    arrays["energies"] = arrays["energies"] - data["train_energies"].mean(dtype=np.float64)
    return {quantity: array.astype(dtype) for quantity, array in arrays.items()}


def initial_weights(numbers: np.ndarray, dtype: str, rng: np.random.Generator) -> Tensors:
    def matrix(rows: int) -> np.ndarray:
        return rng.normal(size=(rows, FEATURES)) / math.sqrt(rows)

    weights = {"elements": rng.normal(size=(len(np.unique(numbers)), 1, FEATURES))}
    for layer in range(LAYERS):
        weights[f"filter{layer}"] = matrix(BASIS) / math.sqrt(len(numbers))
        weights |= {f"{name}{layer}": matrix(FEATURES) for name in ("send", "mix", "update")}
        weights[f"bias{layer}"] = np.zeros(FEATURES)
    weights |= {"hidden": matrix(FEATURES), "readout": rng.normal(size=FEATURES) / FEATURES}
    return {name: weight.astype(dtype) for name, weight in weights.items()}


def schedule(count: int, steps: int, rng: np.random.Generator) -> Iterator[tuple[Any, float]]:
    """Each step's geometries, and its learning rate, which rises briefly and then falls to 0."""
    for done in range(steps):
        rate = RATE * min(1, 50 * (done + 1) / steps) * (1 + math.cos(math.pi * done / steps)) / 2
        yield rng.choice(count, min(BATCH, count), replace=False), rate


def train(
    client: gradwire.Client, data: Tensors, prefix: str, steps: int, seed: int, dtype: str
) -> tuple[list[float], np.ndarray, np.ndarray]:
    """Gives each step's loss, and the energies and forces that it predicts for the test set."""
    rng = np.random.default_rng(seed)
    start = initial_weights(data["numbers"], dtype, rng)
    zeros = {name: np.zeros_like(weight) for name, weight in start.items()}
    arrays = {"w": start, "mean": zeros, "square": zeros, "data": split_of(data, "train", dtype)}
    arrays["molecule"] = molecule_of(data["numbers"], dtype)
    groups = {name: client.put_all(group, f"{prefix}{name}.") for name, group in arrays.items()}
    state = {name: groups[name] for name in ("w", "mean", "square")}
    stepping = client.trace(step, groups=groups)

    losses: list[float] = []
    bar = tqdm(schedule(len(data["train_energies"]), steps, rng), total=steps, unit="step")
    for t, (batch, rate) in enumerate(bar, 1):
        losses.append(float(stepping(**groups, batch=batch, t=t, rate=rate, keep=state)["loss"]))
        bar.set_postfix(loss=f"{np.mean(losses[-100:]):.4f}", refresh=False)

    model = {name: groups[name] for name in ("w", "molecule")}
    positions = data["test_positions"].astype(dtype)
    return losses, *client.trace(predict, groups=model)(**model, positions=positions)


def plot(losses: list[float], forces: np.ndarray, true: np.ndarray, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    curve, parity = figure.subplots(1, 2, width_ratios=(2, 1))
    curve.semilogy(np.arange(1, len(losses) + 1), losses, linewidth=0.4)
    curve.set(xlabel="step", ylabel="loss of the batch")
    parity.plot(true.ravel(), forces.ravel(), ".", markersize=1, color="C1")
    parity.axline((0, 0), slope=1, color="black", linewidth=0.5)
    parity.set(xlabel="true force, eV/Å", ylabel="predicted force, eV/Å")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def load(path: Path) -> Tensors:
    with np.load(path) as file:
        data = {name: file[name] for name in ARRAYS}
    for split in SPLITS:
        shape = (len(data[f"{split}_energies"]), len(data["numbers"]), 3)
        for quantity, needed in zip(QUANTITIES, (shape, shape[:1], shape), strict=True):
            array = data[name := f"{split}_{quantity}"]
            if array.shape != needed or not array.size or not np.isfinite(array).all():
                raise ValueError(f"{name} is {array.shape}, but must be {needed} finite numbers")
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"an npz file of {', '.join(ARRAYS)}")
    parser.add_argument("--url", help="by default GRADWIRE_URL, or localhost:8000")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--plot", type=Path, default=Path("forces.png"))
    given = parser.parse_args()
    if given.steps < 1 or not given.plot.parent.is_dir():
        parser.error("--steps must be 1 or more, and the folder of --plot must exist")
    try:
        data = load(given.data)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        parser.error(f"{given.data} is not an npz file of {', '.join(ARRAYS)}: {error}")

    prefix, started = f"forces-{uuid.uuid4().hex[:8]}.", time.perf_counter()
    with gradwire.Client(given.url) as client:
        try:
            losses, *predicted = train(client, data, prefix, given.steps, given.seed, given.dtype)
        finally:
            client.delete_group(prefix)
    seconds, test = time.perf_counter() - started, split_of(data, "test", "float64")
    energy_error, force_error = (
        1000 * np.sqrt(np.mean((values - test[quantity]) ** 2))
        for values, quantity in zip(predicted, ("energies", "forces"), strict=True)
    )
    summary = f"test RMSE: forces {force_error:.1f} meV/Å, energies {energy_error:.1f} meV"
    plot(losses, predicted[1], test["forces"], f"Force field, {summary}", given.plot)
    print(f"{summary}, after {seconds:.0f} s; the plot is in {given.plot}")


if __name__ == "__main__":
    try:
        main()
    except gradwire.Error as error:
        sys.exit(f"forces.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

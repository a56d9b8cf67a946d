"""The force field example, on a made-up molecule whose atoms are joined by springs."""

import re
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import mse_loss, silu

import gradwire
from examples import forces as example


def springs():
    rng, data = np.random.default_rng(0), {"numbers": np.array([6, 1, 8, 1])}
    rest = torch.tensor([[0, 0, 0], [1.1, 0, 0], [0, 1.3, 0], [0, 0, 1.1]])
    for split, count in (("train", 40), ("test", 9)):
        positions = (rest + torch.from_numpy(rng.normal(0, 0.05, (count, 4, 3)))).requires_grad_()
        energies = torch.stack([stretch(x, rest) for x in positions])
        data[f"{split}_forces"] = -torch.autograd.grad(energies.sum(), positions)[0].numpy()
        data[f"{split}_positions"] = positions.detach().numpy()
        data[f"{split}_energies"] = energies.detach().numpy() - 9000
    return data


def stretch(positions, rest):
    return 5 * (torch.pdist(positions) - torch.pdist(rest)).square().sum()


def losses_in_pytorch(data, steps):
    """The same model, written with dense pairs and trained by PyTorch's own Adam."""
    rng, numbers = np.random.default_rng(0), data["numbers"]
    start = example.initial_weights(numbers, "float64", rng)
    w = {name: torch.tensor(weight, requires_grad=True) for name, weight in start.items()}
    train = {n: torch.tensor(a) for n, a in example.split_of(data, "train", "float64").items()}
    same, species = torch.eye(len(numbers))[..., None], np.unique(numbers, return_inverse=True)[1]
    adam, losses = torch.optim.Adam(w.values()), []
    for batch, rate in example.schedule(len(train["energies"]), steps, rng):
        x = train["positions"][batch].requires_grad_()
        inverse = ((x[:, None] - x[:, :, None]).square().sum(-1, keepdim=True) + same).rsqrt()
        places = inverse * example.BASIS / example.NEAREST - torch.arange(example.BASIS)
        basis, h = (1 - same) * torch.exp(-0.5 * places**2), w["elements"][species, 0][None]
        for n in range(example.LAYERS):
            received = ((basis @ w[f"filter{n}"]) * (h @ w[f"send{n}"])[:, None]).sum(2)
            h = h + silu(received @ w[f"mix{n}"] + w[f"bias{n}"]) @ w[f"update{n}"]
        energies = (silu(h @ w["hidden"]) @ w["readout"]).sum(1)
        forces = -torch.autograd.grad(energies.sum(), x, create_graph=True)[0]
        loss = mse_loss(forces, train["forces"][batch])
        loss = loss + example.ENERGY_WEIGHT * mse_loss(energies, train["energies"][batch])
        adam.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = rate
        adam.step()
        losses.append(loss.item())
    return losses


def test_its_losses_follow_pytorchs(server):
    with gradwire.Client(server.url, key="") as client:
        losses, *_ = example.train(client, data := springs(), "springs.", 20, 0, "float64")
        client.delete_group("springs.")
    assert_allclose(losses, losses_in_pytorch(data, 20), rtol=1e-6)


def run(monkeypatch, folder, data, *arguments):
    np.savez(folder / "springs.npz", **data)
    arguments = ["forces.py", folder / "springs.npz", "--plot", folder / "plot.png", *arguments]
    monkeypatch.setattr(sys, "argv", [*map(str, arguments)])
    example.main()


def test_the_command_learns_and_leaves_no_tensors(server, tmp_path, monkeypatch, capsys):
    data = springs()
    run(monkeypatch, tmp_path, data, "--url", server.url, "--steps", 100, "--dtype", "float64")
    out, progress = capsys.readouterr()
    error = float(re.search(r"forces ([\d.]+) meV", out)[1]) / 1000
    assert error < 0.2 * data["test_forces"].std()
    assert "100/100" in progress and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert not [name for name in server.listed() if name.startswith("forces-")]


def test_arrays_that_do_not_fit_are_named(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, tmp_path, springs() | {"test_forces": np.zeros((1, 4, 3))})
    assert "test_forces is (1, 4, 3), but must be (9, 4, 3)" in capsys.readouterr().err

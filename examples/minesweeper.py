"""Trains GraphSAGE on the minesweeper graph. It is an ordinary PyG script but for one line.

The data and the residual blocks are those of Platonov et al. (ICLR 2023), at a smaller width.
"""

import argparse
import copy

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import to_undirected
from tqdm import trange

import gradwire

WIDTH, BLOCKS, DROPOUT, RATE = 32, 4, 0.2, 0.01


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.conv = SAGEConv(WIDTH, WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = F.gelu(self.conv(self.norm(x), edge_index))
        return x + F.dropout(self.linear(hidden), DROPOUT, self.training)


class Net(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(features, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, edge_index)
        return self.head(x).squeeze(1)


@torch.no_grad()
def roc_auc(model: nn.Module, x: Tensor, edge_index: Tensor, y: Tensor, mask: Tensor) -> float:
    """The chance that a mine scores above a safe cell, in percent."""
    ranks, mines = rankdata(model.eval()(x, edge_index)[mask]), y[mask].numpy() == 1
    return 100 * (ranks[mines].mean() - (mines.sum() + 1) / 2) / (~mines).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="minesweeper.npz")
    parser.add_argument("--url", help="the server; by default GRADWIRE_URL, then localhost:8000")
    parser.add_argument("--in-process", action="store_true", help="train here, with no server")
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    data = {name: torch.from_numpy(array) for name, array in np.load(options.data).items()}
    x, y = data["node_features"].float(), data["node_labels"].float()
    edge_index = to_undirected(data["edges"].T)
    train, val, test = (data[f"{part}_masks"][options.split] for part in ("train", "val", "test"))

    torch.manual_seed(options.seed)
    model = Net(x.size(1))
    if not options.in_process:
        model = gradwire.torch.remote(gradwire.Client(options.url), model)  # The one line.
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    best, best_state = -1.0, model.state_dict()
    for epoch in (bar := trange(1, options.epochs + 1)):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model.train()(x, edge_index)[train], y[train])
        loss.backward()
        optimizer.step()
        if epoch % 10 == 0 or epoch == options.epochs:
            if (score := roc_auc(model, x, edge_index, y, val)) > best:
                best, best_state = score, copy.deepcopy(model.state_dict())
            bar.set_postfix(loss=loss.item(), validation=score)
    model.load_state_dict(best_state)
    print(f"test ROC AUC {roc_auc(model, x, edge_index, y, test):.2f}")


if __name__ == "__main__":
    main()

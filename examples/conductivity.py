"""Recover the conductivity of a plate from noisy potentials, by gradient descent through a sparse Poisson solve."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import trange

import sparsa


class Plate:
    """A square of `side × side` cells, whose edge is held at zero potential."""

    def __init__(self, side: int) -> None:
        cells = torch.arange(side * side).view(side, side)
        self.side, self.rim = side, torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
        i, j = (torch.cat([cells[:, part].flatten(), cells[part].flatten()]) for part in (slice(-1), slice(1, None)))
        self.links = i, j
        self.prepare(torch.cat([i, j, i, j, self.rim]), torch.cat([i, j, j, i, self.rim]))

    def prepare(self, rows: Tensor, cols: Tensor) -> None:
        """Each link adds to four positions, and repeats add up. The pattern is ordered and analysed only once."""
        self.pattern = sparsa.Pattern([rows, cols])

    def terms(self, conductivity: Tensor) -> Tensor:
        """The entries of `-div(conductivity * grad u)`, by finite volumes."""
        first, second = (conductivity.index_select(0, cells) for cells in self.links)
        link = 2 * first * second / (first + second)
        return torch.cat([link, link, -link, -link, 2 * conductivity[self.rim]])

    def potentials(self, conductivity: Tensor, currents: Tensor) -> Tensor:
        return sparsa.linalg.solve(sparsa.SparseTensor(self.pattern, self.terms(conductivity)), currents)

    def blob(self, x: float, y: float, radius: float) -> Tensor:
        """A Gaussian on the unit square."""
        centres = (torch.arange(self.side, dtype=torch.float64) + 0.5) / self.side
        return torch.exp(-((centres - x) ** 2 + (centres[:, None] - y) ** 2) / radius**2).flatten()


class Experiment(NamedTuple):
    plate: Plate
    truth: Tensor  # the logarithm of each cell's conductivity
    currents: Tensor  # (cells, sources)
    potentials: Tensor  # as measured


def generated(side: int = 64, noise: float = 0.01) -> Experiment:
    """A plate with two good conductors and a poor one in it, fed at four places in turn."""
    plate = Plate(side)
    truth = 1.5 * plate.blob(0.3, 0.65, 0.14) - 1.5 * plate.blob(0.68, 0.4, 0.16) + plate.blob(0.7, 0.78, 0.08)
    currents = torch.stack([plate.blob(x, y, 0.15) for x in (0.2, 0.8) for y in (0.2, 0.8)], 1) / side**2
    exact = plate.potentials(truth.exp(), currents)
    return Experiment(plate, truth, currents, exact * (1 + noise * torch.randn_like(exact)))


def objective(experiment: Experiment, field: Tensor) -> Tensor:
    """The misfit of the potentials, and a penalty on roughness."""
    plate, _, currents, measured = experiment
    misfit = (plate.potentials(field.exp(), currents) - measured).square().sum() / measured.square().sum()
    field = field.view(plate.side, plate.side)
    return misfit + 1e-6 * (field.diff(dim=0).square().sum() + field.diff(dim=1).square().sum())


def recover(experiment: Experiment, steps: int) -> Tensor:
    """The logarithm of the conductivity, starting from a uniform plate."""
    field = torch.zeros_like(experiment.truth, requires_grad=True)
    optimizer = torch.optim.Adam([field], lr=0.05, betas=(0.8, 0.99), eps=1e-3 / len(field))
    for _ in trange(steps, leave=False, disable=None):
        optimizer.zero_grad()
        objective(experiment, field).backward()
        optimizer.step()
    return field.detach()


def draw(experiment: Experiment, field: Tensor, path: str) -> None:
    from matplotlib.figure import Figure

    figure, side = Figure((11, 3.6), layout="constrained"), experiment.plate.side
    measured, *fields = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    measured.imshow(experiment.potentials[:, 0].view(side, side), origin="lower")
    measured.set_title("One of four measured potentials")
    for axes, title, shown in zip(fields, ("True", "Recovered"), (experiment.truth, field)):
        image = axes.imshow(shown.view(side, side), "RdBu_r", vmin=-1.5, vmax=1.5, origin="lower")
        axes.set_title(title)
    figure.colorbar(image, ax=fields, label="log conductivity")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64, help="cells along an edge")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--picture", default="conductivity.png", metavar="FILE")
    options = parser.parse_args()
    torch.manual_seed(0)
    experiment = generated(options.side)
    field = recover(experiment, options.steps)
    draw(experiment, field, options.picture)
    print(f"{options.side**2:,} cells, fit: {1 - (field - experiment.truth).norm() / experiment.truth.norm():.3f}")

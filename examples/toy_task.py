"""FedOMG's toy task: plots where logistic regression goes when one feature misleads in a way that differs by domain.

Usage: python examples/toy_task.py [PICTURE]. It needs matplotlib.
"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from pydantic import Field
from torch import nn

import fedweave as fw

SHIFTS = (2, 1, -1, -2)
LOCAL = fw.LocalSgd(lr=0.1, batch_size="full", epochs=5)
METHODS = {"FedAvg": {}, "FedAvg, server rate 1.5": {"server": fw.ServerSgd(lr=1.5)}, "FedOMG": {"rule": fw.Omg()}}


class Trail(fw.Stage):
    """Notes the global weights after every round."""

    needs = fw.Need.SUM_ONLY
    points: list = Field(default_factory=list)

    def __call__(self, updates, state=None):
        return updates, state

    def after_step(self, before, after, state):
        self.points.extend([after] if self.points else [before, after])


def domain(shift, rows=200):
    """The sign of x1 is the label everywhere. x2 follows the label by the domain's shift."""
    signs = torch.arange(rows) % 2 * 2.0 - 1
    x1, x2 = signs * (0.1 + torch.rand(rows)), signs * shift + 2 * torch.rand(rows) - 1
    return torch.stack([x1, x2], 1), (signs > 0).float()[:, None]


def trajectory(parts, train, test):
    """The two weights and the bias after each round, and the last accuracy."""
    model, trail = nn.Linear(2, 1), Trail()
    nn.utils.vector_to_parameters(torch.zeros(3), model.parameters())
    method = fw.Method(local=LOCAL, stages=[trail], **parts)
    result = fw.simulate(model, train, test, method=method, loss=nn.BCEWithLogitsLoss(), rounds=50, eval_every=50)
    return torch.stack(trail.points), result.history["accuracy"][-1]


def main(picture):
    torch.manual_seed(0)
    domains, fresh = [domain(shift) for shift in SHIFTS], [domain(shift) for shift in SHIFTS]
    settings = {"All four domains train": (domains, fresh), "The domain of shift 2 is unseen": (domains[1:], fresh[:1])}
    figure, accuracies = Figure(figsize=(11, 5.4), layout="constrained"), {}
    for at, (title, (train, test)) in enumerate(settings.items()):
        axes = figure.add_subplot(1, 2, at + 1, projection="3d", title=title)
        for (name, parts), width in zip(METHODS.items(), (7, 3, 1.2), strict=True):  # so that none hides another
            points, accuracies[title, name] = trajectory(parts, train, test)
            label = f"{name}: {accuracies[title, name]:.0%} right"
            axes.plot(*points.T.numpy(), "o-", markevery=[-1], markersize=6 + width, linewidth=width, label=label)
            print(f"{title}, {name}: accuracy {accuracies[title, name]:.3f}")
        axes.scatter(0, 0, 0, color="black", label="Start")
        axes.set(xlabel="Weight of x1 (invariant)", ylabel="Weight of x2 (misleading)", zlabel="Bias")
        axes.set(xticks=range(5), yticks=(-1, 0), zticks=(-0.2, 0, 0.2), ylim=(-1.3, 0.3))
        axes.set_box_aspect((1, 1, 0.5), zoom=0.85)
        axes.legend(loc="upper left")
    figure.savefig(picture, dpi=90)
    print(f"Saved {picture}")
    return accuracies


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "toy-task.png"))

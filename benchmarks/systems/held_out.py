"""Small models that are timed last and never tuned on, to show whether the speed carries over to other shapes."""

import torch
from client_data import Clients, dirichlet_clients, made_up
from torch import nn
from torch.nn import functional as F


class First(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(117, 150)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(150), nn.Linear(150, 91), nn.SiLU(), nn.Linear(91, 150)) for _ in range(2)
        )
        self.head = nn.Linear(150, 13)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(torch.tanh(x))


def first_clients() -> Clients:
    return dirichlet_clients(made_up(39_000, (117,), 13), 450, alpha=0.5)


def second() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(2, 11, (3, 5), padding=(1, 2)), nn.LeakyReLU(0.1), nn.AvgPool2d(2),
        nn.Conv2d(11, 21, 3, stride=2, padding=1), nn.GroupNorm(3, 21), nn.ELU(),
        nn.Conv2d(21, 27, 3), nn.ReLU(), nn.Flatten(),
        nn.Linear(27 * 4 * 7, 75), nn.ReLU(), nn.Linear(75, 9),
    )  # fmt: skip


def second_clients() -> Clients:
    return dirichlet_clients(made_up(18_000, (2, 23, 37), 9), 250, alpha=0.5)


class Third(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(523, 22)
        self.near = nn.Conv1d(22, 45, 4)
        self.far = nn.Conv1d(45, 45, 3, padding=2, dilation=2)
        self.head = nn.Linear(45, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool1d(F.relu(self.near(self.embedding(x).transpose(1, 2))), 3)
        return self.head((x + F.gelu(self.far(x))).mean(2))


def third_clients() -> Clients:
    x, y = made_up(25_000, (1, 57), 5)
    return dirichlet_clients(((70 * x[:, 0] + 261).clamp(0, 522).long(), y), 350, alpha=0.5)

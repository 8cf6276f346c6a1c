"""The model and the data."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, TEST_SHARE = 20, 0.2


def mlp():
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


def batches(path, training):
    with np.load(path) as file:
        x, y = torch.from_numpy(file["x"]).flatten(1).float(), torch.from_numpy(file["y"]).long()
    first_test = len(y) - round(TEST_SHARE * len(y))
    rows = slice(first_test) if training else slice(first_test, None)
    return DataLoader(TensorDataset(x[rows], y[rows]), BATCH, shuffle=training)

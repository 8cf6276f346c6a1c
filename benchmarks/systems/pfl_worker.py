"""One of pfl's processes. Data is held in memory, and pfl exchanges only the parameters that train."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import workloads
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from stopwatch import Stopwatch
from torch import distributed


class Classifier(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return workloads.loss(self.net(x), y)

    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Weighted]:
        return {"samples": Weighted(len(y), 1)}


class Shuffled(Dataset):
    """pfl does not shuffle."""

    def iter(self, batch_size: int | None) -> Iterator[workloads.Pair]:
        x, y = self.raw_data
        if batch_size is None:
            return iter([(x, y)])
        rows = torch.randperm(len(y))
        return zip(x[rows].split(batch_size), y[rows].split(batch_size), strict=True)


@dataclass
class AfterRound(TrainingProcessCallback):
    watch: Stopwatch

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.watch()
        return False, Metrics()


def train(name: str, rounds: int) -> None:
    np.random.seed(0)
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects one, as Python made before 3.14
    work = workloads.load(name)
    net, rounds = work.model(), work.rounds(rounds)
    order = itertools.cycle([i for round_ in range(rounds) for i in work.cohort_of(round_)])
    sizes = {i: len(y) for i, (_, y) in enumerate(work.train)}
    data = FederatedDataset(lambda i: Shuffled(work.train[i], user_id=str(i)), lambda: next(order), sizes)
    barrier = distributed.barrier if distributed.is_initialized() else lambda: None
    is_first = not distributed.is_initialized() or distributed.get_rank() == 0
    watch = Stopwatch(work.untimed, rounds, barrier, watches=is_first)
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=rounds, train_cohort_size=work.cohort, val_cohort_size=None),
        SimulatedBackend(data, data, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(Classifier(net), work.optimizer, torch.optim.SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(local_batch_size=work.batch_size, local_num_epochs=work.epochs, local_learning_rate=work.lr),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[AfterRound(watch)],
        send_metrics_to_platform=False,
    )
    if is_first:
        workloads.report(work, net, watch.seconds, bytes=watch.peak_bytes)

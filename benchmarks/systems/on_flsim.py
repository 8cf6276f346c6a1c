"""FedBuff on FLSim 0.1.0, with evaluation and metric reports off.

The mode is the buffer's size. About one cohort is in flight, on FLSim's own virtual clock, and the server takes the
plain mean of a buffer, with the same discount for staleness as fedweave.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ["TQDM_DISABLE"] = "1"  # read when torch imports tqdm

import numpy as np
import torch
import workloads
from torch.nn.functional import cross_entropy


def hashable(cls: type | None = None, plain: Any = dataclasses.dataclass, **options: Any) -> Any:
    """Python 3.11 refuses FLSim's configs as dataclass defaults unless they can be hashed."""
    if cls is None:
        return lambda cls: hashable(cls, **options)
    made = plain(cls, **options)
    if made.__module__.startswith("flsim") and made.__hash__ is None:
        made.__hash__ = object.__hash__
    return made


class Finished(Exception):
    """FLSim counts in passes over all clients; this stops it after a number of server steps."""


class Model:
    def __init__(self, net: torch.nn.Module) -> None:
        self.net = net

    def fl_get_module(self) -> torch.nn.Module:
        return self.net

    def fl_forward(self, batch: workloads.Pair) -> SimpleNamespace:
        return SimpleNamespace(loss=cross_entropy(self.net(batch[0]), batch[1]), num_examples=len(batch[1]))


class User:
    def __init__(self, data: workloads.Pair, size: int) -> None:
        (self.x, self.y), self.size = data, size

    def num_train_examples(self) -> int:
        return len(self.y)

    def num_train_batches(self) -> int:
        return -(-len(self.y) // self.size)

    def train_data(self) -> Iterator[workloads.Pair]:
        return ((self.x[rows], self.y[rows]) for rows in torch.randperm(len(self.y)).split(self.size))


class Users(list[User]):
    num_train_users = list.__len__
    get_train_user = list.__getitem__


def build_trainer(work: workloads.Workload, rounds: int, size: int) -> Any:
    import torch._dynamo  # noqa: F401  (now, so that the patch below reaches FLSim alone)
    from hydra.utils import instantiate

    with mock.patch("dataclasses.dataclass", hashable):
        import flsim.configs  # noqa: F401  (registers the names that start with base_)
        from flsim.utils.config_utils import fl_config_from_json

    starts = {"_base_": "base_poisson_training_start_time_distribution", "training_rate": work.cohort}
    durations = {"_base_": "base_per_user_gaussian_duration_distribution"}
    trainer = {
        "_base_": "base_async_trainer",
        "epochs": rounds,
        "do_eval": False,
        "report_train_metrics": False,
        "client": {"epochs": 1, "optimizer": {"_base_": "base_optimizer_sgd", "lr": work.lr, "momentum": 0}},
        "aggregator": {"_base_": "base_fed_avg_with_lr_hybrid_aggregator", "lr": 1 / size, "buffer_size": size},
        "async_weight": {"staleness_weight": {"_base_": "base_polynomial_staleness_weight", "exponent": 0.5}},
        "training_event_generator": {
            "_base_": "base_async_training_event_generator",
            "training_start_time_distribution": starts,
            "duration_distribution_generator": durations | {"training_duration_mean": 1.0, "training_duration_sd": 0.2},
        },
    }
    return instantiate(fl_config_from_json({"trainer": trainer}).trainer, model=Model(work.model()), cuda_enabled=False)


def main(name: str, rounds: int, cores: int, mode: str) -> None:
    torch.set_num_threads(cores)
    np.random.seed(0)
    work, ends = workloads.load(name), []
    trainer = build_trainer(work, rounds, int(mode))

    def after_server_step(**_: object) -> None:
        ends.append(time.perf_counter())
        if len(ends) == rounds:
            raise Finished

    trainer._report_train_metrics = after_server_step
    users = Users(User(data, work.batch_size) for data in work.train)
    with contextlib.suppress(Finished):
        trainer.train(users, None, num_total_users=len(users), distributed_world_size=1)
    workloads.report(work, trainer.global_model().fl_get_module(), [end - start for start, end in pairwise(ends)])


if __name__ == "__main__":
    main(*workloads.arguments())

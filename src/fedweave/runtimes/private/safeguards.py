"""What stands between a run's clients and its server. Without privacy it passes everything through."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl
import torch

from fedweave.core.messages import Answer, Delivery, Report, Task
from fedweave.core.server import Failure, Server, Step
from fedweave.engine.job import Job
from fedweave.privacy.budget import Budget, Spending
from fedweave.privacy.guarantee import Guarantee
from fedweave.privacy.settings import Privacy
from fedweave.runtimes.private.accounts import ClientAccounts, accounts_of, noise_plan
from fedweave.runtimes.private.arrangement import Arrangement
from fedweave.runtimes.private.hiding import Contributors, Hiding
from fedweave.runtimes.setbacks import warn


class Trainer(Protocol):
    """The engine, or real sites."""

    def ask(self, tasks: Sequence[Task]) -> list[Answer]: ...

    def train(self, tasks: Sequence[Task]) -> Delivery: ...

    def close(self) -> None: ...


class Safeguards:
    def __init__(
        self,
        job: Job,
        clients: Trainer,
        contributors: Callable[[Arrangement], Contributors],
        privacy: Privacy | None,
        rounds: int,
        seed: int,
    ) -> None:
        self._clients, self._privacy, self._names = clients, privacy, job.train.names
        self._accounts = accounts_of(job, plan := noise_plan(job, privacy, rounds))
        arrangement = privacy and Arrangement(job, privacy, plan)
        self._hiding = Hiding(arrangement, contributors(arrangement), seed) if arrangement else None
        self.pipeline = self._hiding.pipeline if self._hiding else job.pipeline
        self.is_private = bool(self._accounts and not self._accounts.settings.reproducible)
        self.hides_clients = bool(plan)
        self.depends_on_rounds = bool(self._accounts and self._accounts.depends_on_rounds)
        # Seeds follow a task's number and a row's place, which shift with whoever else was sampled.
        self.seed = (
            secrets.randbits(63) if self.is_private and self._accounts and self._accounts.samples_secretly else seed
        )
        """For the tasks and the clock."""
        self.budget: Budget | None = None
        self.is_charged, self._column = False, "epsilon" if self.is_private else "nominal_epsilon"

    def go_on_from(self, spending: Spending | None, ledger: tuple[Path, str] | None) -> Spending | None:
        if not self._accounts:
            return None
        self.budget = self._accounts.budget(spending or Spending(np.zeros(len(self._names), np.int64)))
        if ledger and self.is_private and (lost := self.budget.keep_ledger(*ledger)):
            warn(f"the checkpoint lacks the last {lost:,} of the releases, which stay spent, so the run may end sooner")
        return self.budget.spending

    @property
    def is_spent(self) -> bool:
        return bool(self.budget and not self.budget.allows(self.fewest_clients))

    @property
    def fewest_clients(self) -> int:
        """That a step can do with."""
        return max(self._hiding.least if self._hiding else 1, self.pipeline.schedule.fewest_updates)

    def ask(self, tasks: Sequence[Task]) -> list[Answer]:
        """A turn is charged here if it begins with a question, whether or not the client then trains."""
        self._charge(tasks)
        return self._clients.ask(tasks)

    def train(self, tasks: Sequence[Task]) -> Delivery:
        if self._is_too_few(tasks):  # nobody uploads, so nobody's turn is spent
            return Delivery([Report(task.number, state=task.state) for task in tasks], torch.empty(0))
        if not self.pipeline.asks:
            self._charge(tasks)
        return (self._hiding or self._clients).train(tasks)

    def step(self, server: Server) -> Step:
        hiding, state, tree = self._hiding, server.state, self.budget.spending.tree if self.budget else None
        if self.hides_clients and not self.is_charged:  # an empty cohort gets its noise and its step too
            self._charge([])
        self.is_charged = False
        if not hiding:
            return server.step()
        batch = server.batch
        step = server.step(released := hiding.release(batch, state.model, state.version, tree))
        outcomes = hiding.contributors.outcomes()
        failures = [Failure(step.round, task.client, why) for task in batch if (why := outcomes.get(task.number))]
        if not released and len(batch) < hiding.least:
            warn(
                f"round {step.round}: {len(batch):,} clients are too few for a secure sum, so the model stays; use "
                f"over_selection, or a min_batch under {hiding.least:,}"
            )
        used = [task for task in step.tasks if outcomes.get(task.number, "rested") is None]
        return step._replace(tasks=used, failures=step.failures + failures)

    def figures(self) -> dict[str, float]:
        """For the history."""
        if not (self._accounts and self.budget):
            return {}
        return {self._column: self._accounts.epsilon(self.budget)}

    def shown(self, clients: pl.DataFrame) -> pl.DataFrame:
        """The table of clients with each site's epsilon, or without what the noise is there to hide."""
        accounts = self._accounts
        if isinstance(accounts, ClientAccounts):
            hidden = "train_rows", "test_rows", *["updates"] * accounts.samples_secretly
            return clients.with_columns(pl.lit(None, pl.Int64).alias(name) for name in hidden)
        if not (accounts and self.budget):
            return clients
        spent = {str(self._names[site]): each for site, each in accounts.by_site(self.budget).items()}
        return clients.with_columns(pl.Series(self._column, [spent.get(str(name)) for name in clients["client"]]))

    def guarantee(self) -> Guarantee | None:
        secure, accounts = bool(self._privacy and self._privacy.secure), self._accounts
        if not (accounts and self.budget):
            return Guarantee(secure) if secure else None
        own: dict[str, Any] = {key: getattr(accounts.settings, key) for key in ("delta", "clip", "reproducible")}
        own |= {"epsilon": accounts.epsilon(self.budget), "budget": accounts.settings.epsilon}
        return Guarantee(secure, accounts.unit, **own, **accounts.facts())

    def _is_too_few(self, tasks: Sequence[Task]) -> bool:
        return bool(self._hiding and self.pipeline.schedule.synchronous and len(tasks) < self._hiding.least)

    def _charge(self, tasks: Sequence[Task]) -> None:
        if self.budget:
            self.budget.charge([task.client for task in tasks])
            self.is_charged = True

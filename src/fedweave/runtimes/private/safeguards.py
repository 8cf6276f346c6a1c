"""What stands between a simulation's engine and its server. Without privacy it passes everything through."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedweave.core.messages import Answer, Delivery, Task
from fedweave.core.server import Failure, Server, Step
from fedweave.engine.engine import Engine
from fedweave.engine.job import Job
from fedweave.methods.local.dpsgd import DpSgd
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.stages.superquantile import Superquantile
from fedweave.privacy.budget import Budget, Spending
from fedweave.privacy.guarantee import Guarantee
from fedweave.privacy.plan import NoisePlan
from fedweave.privacy.settings import Privacy
from fedweave.runtimes.private.accounts import ClientAccounts, SiteAccounts
from fedweave.runtimes.private.hiding import Hiding
from fedweave.runtimes.setbacks import warn


class Safeguards:
    def __init__(self, job: Job, engine: Engine, privacy: Privacy | None, rounds: int, seed: int) -> None:
        self._engine, self._privacy, self._names = engine, privacy, job.train.names
        plan = _plan(job, privacy, rounds) if privacy and privacy.is_differential else None
        self._accounts: ClientAccounts | SiteAccounts | None = None
        if plan:
            self._accounts = ClientAccounts(plan, job.train.has_data)
        elif isinstance(local := job.pipeline.local, DpSgd):
            self._accounts = SiteAccounts(local, job.train)
        self._hiding = privacy and Hiding(job, engine, privacy, plan, seed)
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
        self._is_charged, self._column = False, "epsilon" if self.is_private else "nominal_epsilon"

    def go_on_from(self, spending: Spending | None, ledger: tuple[Path, str] | None) -> Spending | None:
        if not self._accounts:
            return None
        self.budget = self._accounts.budget(spending or Spending(np.zeros(len(self._names), np.int64)))
        if ledger and self.is_private and (lost := self.budget.keep_ledger(*ledger)):
            warn(f"the checkpoint lacks the last {lost:,} of the releases, which stay spent, so the run may end sooner")
        return self.budget.spending

    @property
    def is_spent(self) -> bool:
        schedule = self.pipeline.schedule
        least = max(self._hiding.least if self._hiding else 1, schedule.fewest_updates)
        return bool(self.budget and not self.budget.allows(least))

    def ask(self, tasks: Sequence[Task]) -> list[Answer]:
        """A turn is charged here if it begins with a question, whether or not the client then trains."""
        self._charge(tasks)
        return self._engine.ask(tasks)

    def train(self, tasks: Sequence[Task]) -> Delivery:
        if not self.pipeline.asks:
            self._charge(tasks)
        return (self._hiding or self._engine).train(tasks)

    def step(self, server: Server) -> Step:
        hiding, state, tree = self._hiding, server.state, self.budget.spending.tree if self.budget else None
        if self.hides_clients and not self._is_charged:  # an empty cohort gets its noise and its step too
            self._charge([])
        self._is_charged = False
        if not hiding:
            return server.step()
        batch = server.batch
        step = server.step(released := hiding.release(batch, state.model, state.version, tree))
        outcomes = hiding.outcomes()
        failures = [Failure(step.round, task.client, why) for task in batch if (why := outcomes.get(task.number))]
        if not released:
            warn(
                f"round {step.round}: {len(batch):,} uploads are too few for a secure sum, so the model stays; use "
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

    def _charge(self, tasks: Sequence[Task]) -> None:
        if self.budget:
            self.budget.charge([task.client for task in tasks])
            self._is_charged = True


def _plan(job: Job, privacy: Privacy, rounds: int) -> NoisePlan:
    schedule, clients = job.pipeline.schedule, int(np.count_nonzero(job.train.has_data))
    rate = min(schedule.cohort / clients, 1) if isinstance(schedule, Sync) and not schedule.over_selection else None
    ratio = next((each.noise_ratio for each in job.pipeline.stages if isinstance(each, Superquantile)), None)
    return NoisePlan.of(privacy, rounds, clients, schedule.turns_needed(rounds, clients), rate, ratio)

"""The simulator: trains clients with the engine, and times their trips on a virtual clock."""

from fedweave.engine.compiled.trace import statistics_of
from fedweave.engine.engine import Choice, Engine
from fedweave.runtimes.engines import engine_for
from fedweave.runtimes.examiners import EngineExaminer, Examiner
from fedweave.runtimes.footprint import require_room
from fedweave.runtimes.history import Row
from fedweave.runtimes.private.arrangement import Arrangement
from fedweave.runtimes.private.contributors import SimulatedContributors
from fedweave.runtimes.timeline import Timeline, Trips
from fedweave.runtimes.training import Training


class Simulation(Training):
    _clients: Engine

    def train_round(self) -> Row | None:
        if self.safeguards.is_private:  # a cluster that cannot be had must cost no budget
            self._clients.connect()
        return super().train_round()

    def _reach_clients(self) -> tuple[Engine, Choice]:
        engine, settings = engine_for(self.job, self.settings), self.settings
        joins_rows = bool(statistics_of(self.job.model)) and not self.job.freezes_buffers
        holds_batch = engine.choice.path == "general" or joins_rows
        require_room(self.job, settings.rounds, self.workers, holds_batch, bool(self._setup.metrics))
        return engine, engine.choice

    def _contributors(self, arrangement: Arrangement) -> SimulatedContributors:
        return SimulatedContributors(arrangement, self._clients, self.settings.seed)

    def _examiner(self, purpose: str) -> Examiner:
        return EngineExaminer(self._clients, self.job.populations[purpose], self._setup, self.settings.seed)

    def _timeline_of(self, trips: Trips) -> Timeline:
        return Timeline(self.settings.clock, self._slowness, self.safeguards.seed, trips)

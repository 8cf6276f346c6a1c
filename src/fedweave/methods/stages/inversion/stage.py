"""Replacing a late update with an estimate of what its client would send now."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import torch
from pydantic import Field

from fedweave.core.flat import HOST
from fedweave.core.parts import Need, Stage
from fedweave.core.randomness import derive, generator
from fedweave.core.replay import Replay, Synthetic, Turn
from fedweave.core.stored import storable
from fedweave.core.updates import Updates
from fedweave.methods.stages.inversion.fitting import Fitting, Target
from fedweave.methods.stages.inversion.switch import Pending, Switch
from fedweave.methods.stages.inversion.uniqueness import Peers


@storable
@dataclass(repr=False)
class Memory:
    """It approximates clients' private data: never show it, and store it only where its owner alone can read."""

    sets: dict[int, Synthetic] = field(default_factory=dict)
    """By client, the least recently fitted first."""
    pending: dict[int, list[Pending]] = field(default_factory=dict)
    peers: Peers = field(default_factory=Peers)
    switch: Switch = field(default_factory=Switch)


class Inversion(Stage, Fitting):
    """Fits synthetic data that reproduces a late update, and trains the current model on it."""

    kind = "inversion"
    needs = Need.ROWS | Need.REPLAY
    estimate: Literal["residual", "replay"] = Field(
        default="residual",
        description="`replay` is the paper's: training on the synthetic data. `residual` adds what the fit missed.",
    )
    iterations: int = Field(default=60, ge=1, description="Of a client's first fit.")
    warm_iterations: int = Field(default=10, ge=1, description="Of a fit that starts from the client's last one.")
    remembered: int = Field(default=1000, ge=0, description="Clients whose last fit is kept. 0 turns warm starts off.")
    min_staleness: int = Field(default=1, ge=1, description="Leave fresher updates as they are.")
    uniqueness: bool = Field(default=False, description="Invert only updates that stand out from their peers.")
    switch_back: bool = Field(default=False, description="Blend back to raw updates once they prove nearer the truth.")

    def __call__(self, updates: Updates, state: Memory | None = None) -> tuple[Updates, Memory]:
        context, memory = updates.context, state or Memory()
        if (replay := context.replay) is None:
            raise ValueError("Inversion needs the model and the local program, so it works only within a run")
        switching = self.switch_back and not replay.drifts and memory.switch.since is None
        if switching:
            with replay.session(derive(context.seed, "switch", context.version)):
                self._judge(updates, memory, replay)
        share = memory.switch.share(context.version)
        rows = self._chosen(updates, memory) if share else []
        targets = [self._target(updates, row, memory, replay) for row in rows]
        fits = self.fit(targets, replay, derive(context.seed, "inversion", context.version)) if rows else []
        matrix = updates.matrix.clone() if rows else updates.matrix
        compensated, residuals = torch.zeros(len(updates)), []
        for row, fit in zip(rows, fits, strict=True):
            assert fit.now is not None
            client, raw = int(updates.clients[row]), updates.matrix[row].cpu()
            offset = raw - fit.replayed if self.estimate == "residual" else torch.zeros_like(raw)
            memory.sets.pop(client, None)
            if fit.residual < 1 and (estimate := fit.now + offset).isfinite().all():
                matrix[row], compensated[row], memory.sets[client] = raw.lerp(estimate, share), True, fit.data
                residuals.append(fit.residual)
                if switching:
                    memory.pending.setdefault(client, []).append(
                        Pending(context.version, fit.data, raw.clone(), offset)
                    )
        while len(memory.sets) > self.remembered:
            del memory.sets[next(iter(memory.sets))]
        while len(memory.pending) > max(self.remembered, 1):
            del memory.pending[next(iter(memory.pending))]
        updates.notes |= {"inverted": len(residuals), "inversion_fallbacks": len(rows) - len(residuals)}
        updates.notes |= {"inversion_residual": fmean(residuals)} if residuals else {}
        updates.notes |= {"inversion_share": share} if self.switch_back else {}
        return updates.replace(matrix=matrix, compensated=compensated), memory

    def _chosen(self, updates: Updates, memory: Memory) -> list[int]:
        late = (updates.lateness >= self.min_staleness) & (updates.weights > 0)
        rows = [row for row in late.nonzero().flatten().tolist() if updates.matrix[row].any()]
        if not self.uniqueness:
            return rows
        versions = updates.context.versions
        rows = [row for row in rows if memory.peers.find_unusual(versions[row], updates.matrix[row])]
        for version, update in zip(versions, updates.matrix, strict=True):
            memory.peers.add(version, update)
        memory.peers.keep_only(updates.context.in_use)
        return rows

    def _target(self, updates: Updates, row: int, memory: Memory, replay: Replay) -> Target:
        context, client = updates.context, int(updates.clients[row])
        warm, now = memory.sets.get(client), Turn(context.current.to(HOST), context.version, context.sizes[row])
        guess = warm or replay.noise(min(self.rows, now.rows), generator(context.seed, "noise", client, now.version))
        iterations = self.warm_iterations if warm else self.iterations
        return Target(updates.matrix[row].cpu(), context.turn(row), guess, iterations, now)

    def _judge(self, updates: Updates, memory: Memory, replay: Replay) -> None:
        """An update that arrives is the truth for the latest estimate made up to the version that it started from."""
        raw_error = estimate_error = 0.0
        for row, client in enumerate(updates.clients.tolist()):
            turn, waiting, truth = updates.context.turn(row), memory.pending.pop(client, []), updates.matrix[row]
            if due := [each for each in waiting if each.version <= turn.version]:
                _, data, raw, offset = due[-1]
                estimate = replay.prepare([turn], self.gradients)(data.x[None], data.y[None])[0].detach() + offset
                raw_error += float(raw.dist(truth.cpu(), 1))
                estimate_error += float(estimate.dist(truth.cpu(), 1))
            if waiting := waiting[len(due) :]:
                memory.pending[client] = waiting
        if raw_error or estimate_error:
            memory.switch.judge(updates.context.version, raw_error, estimate_error)
        if memory.switch.since is not None:
            memory.pending.clear()

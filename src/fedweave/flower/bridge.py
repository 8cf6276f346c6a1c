"""Our server, with Flower's nodes as its clients and their replies as its deliveries."""

import math
from collections.abc import Iterable
from dataclasses import replace
from logging import WARNING
from typing import cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import validate_message_reply_consistency
from flwr.supercore import log

from fedweave.core.messages import Delivery, Report, Task
from fedweave.core.pipeline import Pipeline
from fedweave.core.schedule import Schedule
from fedweave.core.server import Server, ServerState
from fedweave.flower.layout import Layout, Misfit

_MOST_ROWS = 2**53


class Bridge:
    """One run. `app` holds the keys and the metrics' aggregation that the Flower app has chosen."""

    def __init__(
        self, app: FedAvg, pipeline: Pipeline, layout: Layout, arrays: ArrayRecord, seed: int, rounds: int | None
    ) -> None:
        self._app, self._pipeline, self._layout, self._seed, self._rounds = app, pipeline, layout, seed, rounds
        self.arrays, self.state = arrays, ServerState(layout.read(arrays))
        self._nodes: list[int] = []
        self._contents: dict[int, RecordDict] = {}
        self._misfit: Misfit | None = None
        self.seat([], pipeline.schedule)

    def seat(self, nodes: Iterable[int], schedule: Schedule) -> None:
        """Make these nodes the population. A node keeps its client index for the whole run."""
        nodes = set(nodes)
        self._nodes += sorted(nodes.difference(self._nodes))
        is_seated = np.array([node in nodes for node in self._nodes], bool)
        self.state.parts.pop("schedule", None)  # it may have drawn nodes ahead that have since left
        pipeline, layers = replace(self._pipeline, schedule=schedule), self._layout.layers
        self.server = Server(pipeline, self.state, layers, is_seated, self._seed, rounds=self._rounds)

    def adopt(self, arrays: ArrayRecord) -> None:
        """Go on from these arrays. Updates are then measured from just what was sent, even in half precision."""
        self.arrays, self.state.model = arrays, self._layout.read(arrays)

    def node_of(self, task: Task) -> int:
        return self._nodes[task.client]

    def content_for(self, task: Task, config: ConfigRecord) -> RecordDict:
        arrays = self.arrays if task.start is self.state.model else self._layout.write(task.start)
        return RecordDict({self._app.arrayrecord_key: arrays, self._app.configrecord_key: config})

    def take(self, task: Task, reply: Message) -> bool:
        """End a task with its reply. Returns whether that was usable, even if it is too stale to be wanted."""
        try:
            report, update = self._read(task, reply)
        except ValueError as error:
            self._misfit = error if isinstance(error, Misfit) else self._misfit
            self.lose(task, str(error))
            return False
        if not self.server.arrive(task.number):
            log(WARNING, "Left out node %d: its update is %d steps old", self.node_of(task), task.staleness)
            return True
        pipeline = self._pipeline
        values = update[None] if pipeline.keeps_rows else update.mul_(pipeline.summing_weight(task, report))
        self.server.receive(Delivery([report], values))
        self._contents[task.number] = reply.content
        return True

    def lose(self, task: Task, reason: str) -> None:
        log(WARNING, "Left out node %d: %s", self.node_of(task), reason)
        self.server.lose(task.number)

    def require_fit(self) -> None:
        """After a round without a step. If no reply has ever been usable, misfits are the app's fault."""
        if self._misfit and not self.state.uploads:
            raise ValueError(f"no node's reply fits initial_arrays: {self._misfit}")

    def step(self) -> MetricRecord | None:
        """Moves `arrays` on, and returns the metrics of the replies that went into that."""
        step = self.server.step()
        self.adopt(self._layout.write(self.state.model))
        contents, weight = [self._contents.pop(task.number) for task in step.tasks], self._app.weighted_by_key
        try:
            validate_message_reply_consistency(contents, weight, check_arrayrecord=False)
        except InconsistentMessageReplies:
            log(WARNING, "The nodes' training metrics have different keys, so they are not aggregated")
            return None
        metrics = self._app.train_metrics_aggr_fn(contents, weight)
        figures = {name: float(value) for name, value in step.figures.items() if name != "train_loss"}
        if not self._pipeline.schedule.synchronous:
            figures["staleness"] = float(np.mean([task.staleness for task in step.tasks]))
        return MetricRecord({**figures, **metrics})

    def _read(self, task: Task, reply: Message) -> tuple[Report, torch.Tensor]:
        if reply.has_error():
            raise ValueError(f"error {reply.error.code}: {reply.error.reason}")
        arrays, metrics = list(reply.content.array_records.values()), list(reply.content.metric_records.values())
        if (len(arrays), len(metrics)) != (1, 1):
            raise ValueError(
                f"a reply needs one ArrayRecord and one MetricRecord, not {len(arrays)} and {len(metrics)}"
            )
        rows = metrics[0].get(key := self._app.weighted_by_key)
        if not (isinstance(rows, int | float) and 0 < rows < _MOST_ROWS):
            raise ValueError(
                f"its metric {key!r} must be a positive number, but is {'missing' if rows is None else rows}"
            )
        end = self._layout.read(arrays[0])
        update = task.start.weights - end.weights
        if not update.dot(update).isfinite():  # so that no weighted sum of updates can overflow
            raise ValueError("training diverged")
        changed = {name: new for name, new in end.buffers.items() if not torch.equal(new, task.start.buffers[name])}
        # The app's loss has no agreed name. A part that reads it is told so, and gets no zero.
        return Report(task.number, rows=cast(int, rows), loss=math.nan, buffers=changed), update

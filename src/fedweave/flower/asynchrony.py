"""Rounds in which the server waits for a full buffer, and never for a certain node."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from logging import INFO, WARNING
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.supercore import log

from fedweave.core.messages import Task
from fedweave.flower.bridge import Bridge
from fedweave.methods.schedules.concurrent import Concurrent

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]

_POLL_SECONDS = 0.2
_TRIES = 3  # a node that fails this often in a round rests until the next


class _Trip(NamedTuple):
    task: Task
    deadline: float


@dataclass
class _Evaluation:
    round: int
    awaited: set[str]
    deadline: float
    replies: list[Message] = field(default_factory=list)


class AsynchronousRun:
    """Keeps one training message in flight for each node that the schedule has chosen.

    A node takes its messages in turn, so evaluating after every step would hold all nodes to the slowest one's
    pace. Instead nothing waits for an evaluation, and the next begins only once the last has ended.
    """

    def __init__(self, app: FedAvg, bridge: Bridge, schedule: Concurrent, grid: Grid, timeout: float) -> None:
        self._app, self._bridge, self._schedule, self._grid, self._timeout = app, bridge, schedule, grid, timeout
        self._result = Result(arrays=bridge.arrays)
        self._trips: dict[str, _Trip] = {}
        self._replies: dict[str, Message] = {}  # to trips, until the buffer has room
        self._online: set[int] = set()
        self._seated: tuple[set[int], Concurrent] | None = None
        self._failures = Counter[int]()
        self._evaluation: _Evaluation | None = None

    def run(self, rounds: int, train: ConfigRecord, evaluate: ConfigRecord, evaluate_fn: Evaluate | None) -> Result:
        result = self._result
        self._evaluate_here(0, evaluate_fn)
        sample_nodes(self._grid, self._app.min_available_nodes, self._app.min_train_nodes)
        for number in range(1, rounds + 1):
            log(INFO, "[ROUND %s/%s]", number, rounds)
            if self._fill_buffer(ConfigRecord({**train, "server-round": number})):
                self._note(result.train_metrics_clientapp, number, self._bridge.step(), "Training")
                result.arrays = self._bridge.arrays
            if number == rounds:
                self._finish_evaluation()
            if not self._evaluation:
                self._begin_evaluation(number, ConfigRecord(dict(evaluate)))
            self._evaluate_here(number, evaluate_fn)
        self._finish_evaluation()
        return result

    def _fill_buffer(self, config: ConfigRecord) -> bool:
        """Returns whether that succeeded. As in Flower's own rounds, a failure costs the round and not the run."""
        deadline, bridge = time.monotonic() + self._timeout, self._bridge
        self._failures.clear()
        while True:
            self._seat()
            self._send(bridge.server.dispatch(), config)
            if bridge.server.ready:
                return True
            has_given_up = not self._trips and any(count >= _TRIES for count in self._failures.values())
            if has_given_up or time.monotonic() > deadline:
                bridge.require_fit()
                cause = "nodes keep failing" if has_given_up else f"{self._timeout:g} s have passed"
                log(WARNING, "The buffer is not full and %s, so the model stays as it is in this round", cause)
                return False
            self._poll()
            if bridge.server.ready:  # whoever starts next should get the new model
                return True

    def _seat(self) -> None:
        """Fit the schedule to the nodes that are there now."""
        bridge, app = self._bridge, self._app
        self._online = set(self._grid.get_node_ids())
        busy = set(map(bridge.node_of, [*bridge.state.in_flight.values(), *bridge.state.buffered.values()]))
        nodes = busy | {node for node in self._online if self._failures[node] < _TRIES}
        share = max(int(len(self._online) * app.fraction_train), app.min_train_nodes, 1)
        schedule = self._schedule.model_copy(update={"concurrency": self._schedule.concurrency or share})
        schedule = schedule.fitted(np.ones(max(len(self._online), self._schedule.fewest_updates), bool))
        if (nodes, schedule) != self._seated:
            self._seated = nodes, schedule
            bridge.seat(nodes, schedule)
            if len(nodes) < schedule.fewest_updates:
                log(INFO, "Waiting for nodes: %d can train, and a step takes %d", len(nodes), schedule.fewest_updates)

    def _send(self, tasks: list[Task], config: ConfigRecord) -> None:
        bridge = self._bridge
        for task in tasks:
            content = bridge.content_for(task, config)
            message = Message(content, bridge.node_of(task), MessageType.TRAIN, ttl=self._timeout)
            # One at a time, since a grid may leave a refused message out of the ids that it returns.
            if sent := next(iter(self._grid.push_messages([message])), None):
                self._trips[sent] = _Trip(task, time.monotonic() + self._timeout)
            else:
                bridge.lose(task, "the SuperLink did not take its message")
                self._failures[bridge.node_of(task)] += 1

    def _poll(self) -> None:
        evaluation, bridge = self._evaluation, self._bridge
        awaited = [
            *(sent for sent in self._trips if sent not in self._replies),
            *(evaluation.awaited if evaluation else ()),
        ]
        replies = list(self._grid.pull_messages(awaited)) if awaited else []
        for reply in sorted(replies, key=lambda reply: reply.metadata.created_at):
            # The SuperLink's own error replies do not name the node.
            if (asked := reply.metadata.reply_to_message_id) in self._trips:
                self._replies[asked] = reply
            elif evaluation and asked in evaluation.awaited:
                evaluation.awaited.remove(asked)
                evaluation.replies.append(reply)
        has_news = bool(replies or self._replies)
        self._take_replies()
        for sent, reason in list(self._hopeless()):
            bridge.lose(self._trips.pop(sent).task, reason)
        if evaluation and (not evaluation.awaited or time.monotonic() > evaluation.deadline):
            self._evaluation, metrics = None, self._app.aggregate_evaluate(evaluation.round, evaluation.replies)
            self._note(self._result.evaluate_metrics_clientapp, evaluation.round, metrics, "The nodes' evaluation")
        elif not has_news:
            time.sleep(_POLL_SECONDS)

    def _take_replies(self) -> None:
        """No more than the next step takes, since an update's staleness is fixed as it enters the buffer."""
        while self._replies and not self._bridge.server.ready:
            task = self._trips.pop(sent := next(iter(self._replies))).task
            self._failures[self._bridge.node_of(task)] += not self._bridge.take(task, self._replies.pop(sent))

    def _hopeless(self) -> Iterator[tuple[str, str]]:
        for sent, (task, deadline) in self._trips.items():
            if sent in self._replies:
                continue
            if self._bridge.node_of(task) not in self._online:
                yield sent, "it has gone offline"
            elif time.monotonic() > deadline:
                yield sent, f"no reply in {self._timeout:g} s"

    def _begin_evaluation(self, number: int, config: ConfigRecord) -> None:
        app = self._app
        if not app.fraction_evaluate:
            return
        if len(list(self._grid.get_node_ids())) < max(app.min_available_nodes, app.min_evaluate_nodes):
            log(WARNING, "Too few nodes are online to evaluate round %d", number)  # Flower would wait for more
            return
        messages = list(app.configure_evaluate(number, self._bridge.arrays, config, self._grid))
        awaited = set(filter(None, self._grid.push_messages(messages)))
        self._evaluation = _Evaluation(number, awaited, time.monotonic() + self._timeout)

    def _finish_evaluation(self) -> None:
        self._trips, self._replies = {}, {}  # no step is left to use them
        while self._evaluation:
            self._poll()

    def _evaluate_here(self, number: int, evaluate_fn: Evaluate | None) -> None:
        metrics = evaluate_fn(number, self._bridge.arrays) if evaluate_fn else None
        self._note(self._result.evaluate_metrics_serverapp, number, metrics, "The server's evaluation")

    def _note(self, history: dict[int, MetricRecord], number: int, metrics: MetricRecord | None, what: str) -> None:
        if metrics is not None:
            log(INFO, "\t└──> %s, round %d: %s", what, number, metrics)
            history[number] = metrics

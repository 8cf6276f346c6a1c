"""A method's server side, in the place of Flower's `FedAvg`."""

from collections.abc import Iterable
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.supercore import log
from torch import nn

from fedweave.flower.asynchrony import AsynchronousRun, Evaluate
from fedweave.flower.bridge import Bridge
from fedweave.flower.layout import Layout
from fedweave.flower.refusals import check_server_side
from fedweave.methods.method import Method
from fedweave.methods.presets import DEFAULT_PRESET, method_of, name_of
from fedweave.methods.schedules.concurrent import Concurrent
from fedweave.methods.schedules.sync import Sync


class Strategy(FedAvg):
    """Drives any ClientApp that works with `FedAvg`.

    Args:
        method: a preset's name or a `Method`. One that needs anything more of the clients raises a `ValueError`.
        model: the PyTorch model that the arrays belong to. Without it, their keys and shapes say which are weights.
        seed: for the method's own choices. Synchronous rounds are sampled by Flower.
        options: those of `FedAvg`.
    """

    def __init__(
        self, method: Method | str = DEFAULT_PRESET, *, model: nn.Module | None = None, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.method = method_of(method)
        check_server_side(self.method, self.fraction_train)
        self._model, self._seed = model, seed
        self._bridge: Bridge | None = None

    def summary(self) -> None:
        log(INFO, "\t├──> Method: %s", name_of(self.method))
        super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
    ) -> Result:
        """As `FedAvg.start`. Under an asynchronous schedule, a round is one step of the server."""
        bridge, schedule = self._begin(initial_arrays, num_rounds), self.method.schedule
        if not isinstance(schedule, Concurrent):
            whole = super().start(grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn)
            whole.arrays = whole.arrays or initial_arrays  # Flower gives none if no round had a step
            return whole
        for name in ("configure_train", "aggregate_train"):
            if getattr(type(self), name) is not getattr(Strategy, name):
                raise ValueError(
                    f"{name_of(self.method)} has no synchronous rounds, so it would never call your {name}; "
                    "evaluate_fn is called after every step"
                )
        self.summary()
        run = AsynchronousRun(self, bridge, schedule, grid, timeout)
        result = run.run(num_rounds, train_config or ConfigRecord(), evaluate_config or ConfigRecord(), evaluate_fn)
        log(INFO, "Final results:\n%s", result)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.method.schedule.synchronous:
            raise ValueError(
                f"{name_of(self.method)} has no synchronous rounds, so no other strategy can wrap it; call its start()"
            )
        bridge = self._bridge or self._begin(arrays, None)  # a strategy that wraps this one has its own start()
        if arrays is not bridge.arrays:
            bridge.adopt(arrays)
        sampled = super().configure_train(server_round, arrays, config, grid)
        messages = {message.metadata.dst_node_id: message for message in sampled}
        bridge.server.lose_all()
        bridge.seat(messages, Sync(cohort=max(len(messages), 1)))
        for task in bridge.server.dispatch():
            messages[bridge.node_of(task)].content = bridge.content_for(task, config)
        return list(messages.values())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not (bridge := self._bridge):
            raise ValueError("updates are measured from the arrays that were sent, so call configure_train first")
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        for task in list(bridge.state.in_flight.values()):  # in a fixed order, so that the sums repeat
            if reply := by_node.pop(bridge.node_of(task), None):
                bridge.take(task, reply)
            else:
                bridge.lose(task, "no reply")
        for node, reply in by_node.items():
            log(WARNING, "Left out a reply from %d: %s", node, reply.error.reason if reply.has_error() else "not asked")
        if not bridge.state.buffered:
            bridge.require_fit()
            return None, None
        log(INFO, "aggregate_train: %d usable replies", len(bridge.state.buffered))
        metrics = bridge.step()
        return bridge.arrays, metrics

    def _begin(self, arrays: ArrayRecord, rounds: int | None) -> Bridge:
        layout = Layout(arrays, self._model)
        log(INFO, "Arrays: %s", layout.describe())
        self._bridge = Bridge(self, self.method.pipeline(), layout, arrays, self._seed, rounds)
        return self._bridge

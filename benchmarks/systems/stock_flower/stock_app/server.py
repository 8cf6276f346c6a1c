"""Writes each round's wall seconds, and those of the app's own code on the critical path, to the file `out`."""

import json
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import mlp

app = ServerApp()


class TimedFedAvg(FedAvg):
    def __init__(self, nodes):
        super().__init__(min_train_nodes=nodes, min_evaluate_nodes=nodes, min_available_nodes=nodes)
        self.own = Counter()

    def aggregate_train(self, server_round, replies):
        return self._timed(super().aggregate_train, server_round, list(replies))

    def aggregate_evaluate(self, server_round, replies):
        return self._timed(super().aggregate_evaluate, server_round, list(replies))

    def _timed(self, aggregate, server_round, replies):
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        if errors or len(replies) < self.min_available_nodes:
            raise RuntimeError(f"round {server_round} has {len(replies)} replies, with the errors {errors}")
        slowest, began = max(reply.content["metrics"]["seconds"] for reply in replies), time.perf_counter()
        aggregated = aggregate(server_round, replies)
        self.own[server_round] += slowest + time.perf_counter() - began
        return aggregated


@app.main()
def main(grid, context):
    config, ends = context.run_config, []
    strategy, arrays = TimedFedAvg(config["nodes"]), ArrayRecord(mlp().state_dict())
    result = strategy.start(grid, arrays, config["rounds"], evaluate_fn=lambda *_: ends.append(time.perf_counter()))
    rounds = [
        {"round": end - start, "own": strategy.own[at], "accuracy": result.evaluate_metrics_clientapp[at]["accuracy"]}
        for at, (start, end) in enumerate(pairwise(ends), 1)
    ]
    Path(config["out"]).write_text(json.dumps(rounds))

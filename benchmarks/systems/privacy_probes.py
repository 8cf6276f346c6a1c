"""Measurements of privacy's costs, each printed as JSON: python privacy_probes.py NAME [ARGUMENTS]."""

import json
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

import fedweave as fw
from fedweave.privacy.secure.collector import Collector
from fedweave.privacy.secure.holder import KeyHolder
from fedweave.privacy.secure.sender import Sender
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.wire import Keys

_LENGTH = 1_000_000


def _parties(size: int, deviation: float) -> tuple[list[Sender], Collector, list[KeyHolder]]:
    server, *holders = (Keys.generate() for _ in range(5))
    keys = {"server": server.public.hex(), "holders": [each.public.hex() for each in holders], "threshold": 3}
    batch = {"least": size, "most": 2 * size, "honest": size, "deviation": deviation}
    terms = Terms(run="benchmark", purpose="updates", length=_LENGTH, bound=1.0, **batch, **keys).to_bytes()
    collector, *others = parties = [Collector(terms, server), *(KeyHolder(terms, each) for each in holders)]
    clients = [Keys.generate() for _ in range(size)]
    for party in parties:
        for client, own in enumerate(clients):
            party.register(client, own.public)
    return [Sender(terms, *client) for client in enumerate(clients)], collector, others


def batch(size: str, deviation: str = "0") -> dict[str, float]:
    """One secure sum of a million values, with each party's seconds on one core, and the process's peak bytes."""
    senders, collector, holders = _parties(int(size), float(deviation))
    values, spent = np.random.default_rng(0).standard_normal(_LENGTH, np.float32) / 1000, Counter[str]()

    def timed(party: str, action: Callable[..., Any], *arguments: Any) -> Any:
        start, result = time.perf_counter(), action(*arguments)
        spent[party] += time.perf_counter() - start
        return result

    def once() -> None:
        for sender in senders:
            tickets = timed("server", collector.accept, timed("client", sender.upload, values))
            for holder, ticket in zip(holders, tickets, strict=True):
                timed("holder", holder.admit, ticket)
        proposal = timed("server", collector.propose, range(len(senders)))
        approvals = {at: timed("holder", holder.approve, proposal) for at, holder in enumerate(holders)}
        requests = timed("server", collector.requests, approvals)
        timed("server", collector.unmask, {at: timed("holder", holders[at].release, requests[at]) for at in requests})

    once()
    seconds = {"client": spent["client"] / len(senders), "server": spent["server"], "holder": spent["holder"] / 4}
    tracemalloc.start()  # which slows what it watches
    once()
    return seconds | {"bytes": tracemalloc.get_traced_memory()[1]}


def rounds(fashion: str) -> dict[str, float]:
    """By mechanism, the median seconds of a round of 100 of 1,000 clients."""
    data = fw.load_clients(fashion, private=True, partition=fw.Iid(clients=1000))
    noise = {"noise_multiplier": 0.1, "clip": 1.0, "delta": 1e-5, "max_participations": 3}
    kinds = {
        "none": None,
        "central noise": fw.Privacy(**noise),
        "tree noise": fw.Privacy(**noise, noise="tree"),
        "secure sums": fw.Privacy(secure=True),
        "distributed noise": fw.Privacy(**noise, secure=True),
    }
    methods = {name: fw.Method(privacy=each) for name, each in kinds.items()}
    methods["DP-SGD"] = fw.Method(local=fw.DpSgd(noise_multiplier=1.0, delta=1e-5))
    model = fw.model_for(data, "mlp")
    return {
        name: median(fw.simulate(model, data.train, method=method, rounds=9).history["seconds"])
        for name, method in methods.items()
    }


if __name__ == "__main__":
    if sys.argv[1] == "batch":
        torch.set_num_threads(1)
    print(json.dumps({"batch": batch, "rounds": rounds}[sys.argv[1]](*sys.argv[2:])))

"""Adding up simulated clients' vectors through the secure protocol."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedweave.core.cores import use_cores
from fedweave.core.messages import Task
from fedweave.privacy.entropy import Stream
from fedweave.privacy.secure.collector import Collector
from fedweave.privacy.secure.holder import KeyHolder
from fedweave.privacy.secure.sender import Sender
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.wire import Keys


class SecureSum:
    """Plays every party, with real keys and messages. In one process that isolates nothing."""

    def __init__(self, holders: int, seed: int | None, **terms: Any) -> None:
        """With a `seed`, the clients' noise repeats. A resumed run has new keys, since no batch outlasts a round."""
        of_server, of_holders = Keys.generate(), [Keys.generate() for _ in range(holders)]
        keys = {"server": of_server.public.hex(), "holders": [each.public.hex() for each in of_holders]}
        self.terms, self._seed = Terms.model_validate({"run": secrets.token_hex(16)} | keys | terms), seed
        self._agreed = self.terms.to_bytes()
        self._collector = Collector(self._agreed, of_server)
        self._holders = [KeyHolder(self._agreed, each) for each in of_holders]
        self._clients: dict[int, tuple[Keys, int]] = {}
        self._waiting: set[int] = set()

    def add(self, task: Task, values: np.ndarray, weight: float) -> None:
        """Several threads may call it at once, for different clients."""
        keys, uploads = self._clients.get(task.client) or self._registered(task.client)
        sender = Sender(self._agreed, task.client, keys, uploads)
        upload = sender.upload(values, weight, Stream.fresh(self._seed, self.terms.purpose, task.number))
        self._clients[task.client] = keys, sender.uploads
        for holder, ticket in zip(self._holders, self._collector.accept(upload), strict=True):
            holder.admit(ticket)
        self._waiting.add(task.client)

    def total(self, clients: Sequence[int]) -> np.ndarray | None:
        """`None` if they are too few. All other uploads are dropped."""
        is_enough, collector, answers = len(clients) >= self.terms.least, self._collector, dict[int, bytes]()
        collector.drop(self._waiting.difference(clients if is_enough else ()))
        self._waiting = set()
        if not is_enough:
            return None
        proposal = collector.propose(clients)
        requests = collector.requests({at: holder.approve(proposal) for at, holder in enumerate(self._holders)})
        with use_cores() as cores:
            cores.share(lambda _, at: answers.update({at: self._holders[at].release(requests[at])}), list(requests))
        return collector.unmask(answers)

    def _registered(self, client: int) -> tuple[Keys, int]:
        self._collector.register(client, public := (keys := Keys.generate()).public)
        for holder in self._holders:
            holder.register(client, public)
        return keys, 0

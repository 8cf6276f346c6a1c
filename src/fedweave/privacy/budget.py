"""What a run has spent, and the record that keeps a resumed run from spending it again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedweave.core.files import Journal
from fedweave.core.stored import storable
from fedweave.privacy.tree import Tree


class Spent(Exception):
    """The budget allows no further step."""


@storable
@dataclass
class Spending:
    turns: np.ndarray
    """For each client, the releases that it was in. Under secret sampling they are not counted."""
    releases: int = 0
    tree: Tree = field(default_factory=Tree)


class Budget:
    """Limits on releases and on each client's turns, within which epsilon stays within its target."""

    def __init__(self, spending: Spending, caps: np.ndarray | None, most_releases: int) -> None:
        self.spending, self._most_releases = spending, most_releases
        self.turns_left = None if caps is None else caps - spending.turns
        self.most_turns = int(spending.turns.max())
        self._able = len(spending.turns) if self.turns_left is None else int((self.turns_left > 0).sum())
        self._ledger: Journal | None = None

    def allows(self, clients: int) -> bool:
        """Whether there can be one more release, from so many clients."""
        return self.spending.releases < self._most_releases and self._able >= clients

    @property
    def has_retired(self) -> bool:
        """Whether some client has taken all its turns."""
        return self.turns_left is not None and bool(self.spending.turns[self.turns_left <= 0].any())

    def charge(self, clients: Sequence[int]) -> None:
        """Call it before anything is released from these clients."""
        left, charged = self.turns_left, [] if self.turns_left is None else list(clients)
        if len(set(charged)) < len(charged):
            raise ValueError("the schedule puts a client into one step twice, which the accounting does not cover")
        if not self.allows(0) or (left is not None and (left[charged] < 1).any()):
            raise Spent
        if self._ledger:
            self._ledger.append([self.spending.releases + 1, charged])
        self._count(charged)

    def keep_ledger(self, file: Path, identity: str) -> int:
        """Record every release from now on. Returns how many the file holds that `spending` had lost."""
        ledger, known = Journal(file), self.spending.releases
        own, *entries = ledger.entries() or [None]
        if own not in (None, identity):
            raise ValueError(f"{file} records what a run with other data or settings spent; start a new run")
        if known > len(entries) or any(entry[0] != number for number, entry in enumerate(entries, 1)):
            raise ValueError(f"{file} is missing or incomplete, so the privacy spent is unknown; put it back")
        if own is None:
            ledger.append(identity)
        for _, clients in entries[known:]:
            self._count(clients)
        if len(entries) > known:  # its blocks would cover the same flushes twice, while a new tree only adds turns
            self.spending.tree = Tree()
        self._ledger = ledger
        return len(entries) - known

    def _count(self, clients: list[int]) -> None:
        self.spending.releases += 1
        if self.turns_left is not None:
            self.spending.turns[clients] += 1
            self.turns_left[clients] -= 1
            self._able -= int((self.turns_left[clients] == 0).sum())
            self.most_turns = int(self.spending.turns[clients].max(initial=self.most_turns))

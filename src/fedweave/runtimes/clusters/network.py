"""Running the clusters side by side in virtual time, and carrying their heads' messages."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedweave.clusters.head import HeadState
from fedweave.clusters.settings import Network
from fedweave.core.randomness import generator
from fedweave.core.stored import storable
from fedweave.runtimes.callbacks import Callback
from fedweave.runtimes.checkpoint import FREE_TO_CHANGE, LEDGER, Checkpoints, Stored
from fedweave.runtimes.clusters.heads import Member, in_cluster
from fedweave.runtimes.clusters.result import ClusterResult
from fedweave.runtimes.history import Row
from fedweave.runtimes.setbacks import warn
from fedweave.runtimes.settings import RunSettings, plain


@storable
@dataclass
class Traffic:
    """All that lasts of a network, beside its clusters' own runs."""

    heads: dict[str, HeadState]
    waiting: dict[str, Row] = field(default_factory=dict)
    """The heads that have stepped and wait for their exchange, each with its round's figures so far."""
    outages: Counter[str] = field(default_factory=Counter)
    """By head, those that are over."""
    missed: Counter[str] = field(default_factory=Counter)
    """By head, the rounds of those."""
    sent: Counter[str] = field(default_factory=Counter)
    """By head, in bytes."""


class NetworkSimulation:
    """A head's rounds between two exchanges depend on no other head, so only the exchanges need to be in order."""

    def __init__(self, members: Mapping[str, Member], network: Network, settings: RunSettings) -> None:
        self.members, self._network, self._settings = members, network, settings
        self._traffic = Traffic({name: each.head.state for name, each in members.items()})
        self._checkpoints: Checkpoints | None = None
        self._callbacks: dict[str, list[Callback]] = {}

    def keep_checkpoints(self, folder: Path) -> None:
        """One for all heads, and a ledger for each that spends privacy."""
        runs, facts = [each.run for each in self.members.values()], {"network": plain(self._network.table())}
        for name, (run, head, student, _) in self.members.items():
            own = run.identity | {"place": plain(head.place), "data that is public": student and student.basis}
            facts |= {f"{key} of cluster {name}": value for key, value in own.items() if key not in FREE_TO_CHANGE}
        every, spends = self._settings.checkpoint_every, any(run.safeguards.is_private for run in runs)
        checkpoints = Checkpoints(folder, [run.job for run in runs], facts, every, spends)
        if stored := checkpoints.read():
            self._traffic = stored.shared
        for at, (name, member) in enumerate(self.members.items()):
            member.head.state = self._traffic.heads[name]
            with in_cluster(name):
                ledger = (folder / LEDGER).with_suffix(f".{at + 1}.jsonl")
                member.run.take_up(stored.runs[at] if stored else None, ledger, checkpoints.identity)
        self._checkpoints = checkpoints

    def run(self, callbacks_of: Callable[[str], list[Callback]]) -> None:
        state = Stored([each.run.progress for each in self.members.values()], self._traffic)
        self._callbacks = {name: callbacks_of(name) for name in self.members}
        checkpoints, goes_on = self._checkpoints, True
        with ExitStack() as stack:
            for name, member in self.members.items():
                stack.enter_context(member.run.running(self._callbacks[name]))
                stack.enter_context(closing(member.student.engine) if member.student else nullcontext())
            while goes_on:
                with checkpoints.after(state) if checkpoints else nullcontext():
                    goes_on = self._act()
        if checkpoints:
            checkpoints.write(state)

    def result(self) -> ClusterResult:
        heads = {name: each.run.result() for name, each in self.members.items()}
        about = {
            name: {"family": each.head.place.family, "down": self._is_down(name)} for name, each in self.members.items()
        }
        ignored = {name: each.head.state.ignored for name, each in self.members.items()}
        return ClusterResult.of(heads, about, ignored, self._settings.seed, plain(self._network.table()))

    def _act(self) -> bool:
        """One round of one head, or one exchange. Returns whether there was anything to do."""
        waiting, live = self._traffic.waiting, [name for name in self.members if not self._is_down(name)]
        working = [name for name in live if name not in waiting and not self.members[name].run.is_over]
        midway = [name for name in waiting if not self._closes(name, waiting[name]["round"])]
        if returning := self._returning(live, is_idle=not (working or midway)):
            self._revive(returning, live)
        elif working:
            self._train(min(working, key=self._time))
        elif midway and not self._network.in_lockstep:
            self._exchange([min(midway, key=self._time)])
        elif waiting:  # the last exchange is always in lockstep, so that no head ends on its own clients alone
            self._exchange([name for name in live if name in (midway or waiting)])
        else:
            return False
        return True

    def _train(self, name: str) -> None:
        run = self.members[name].run
        with in_cluster(name):
            row = run.train_round()
        self.members[name].head.state.is_behind |= bool(row and row["round"] < run.settings.rounds and run.is_spent)
        if row and (self._round_of(name) % self._network.exchange_every == 0 or self._closes(name, row["round"])):
            self._traffic.waiting[name] = row
        elif row:
            self._end_round(name, row, None)

    def _closes(self, name: str, own_round: int) -> bool:
        """Whether this round is the head's last, and it stays up after it."""
        return self.members[name].run.is_last(own_round) and not self._fails_after(name, own_round)

    def _exchange(self, group: list[str]) -> None:
        waiting = self._traffic.waiting
        for name, member in self.members.items():
            has_ended = member.run.progress.server.version >= member.run.settings.rounds
            if name in group:
                self._send(name, None)
            elif has_ended and not (self._is_down(name) or self._network.rule):  # it still answers those that go on
                self._send(name, group)
        heard = {name: len(self.members[name].head.state.inbox) for name in group}
        for name in group:
            with in_cluster(name):
                run = self.members[name].run
                run.current = self.members[name].head.mix(run.current)
        for name in group:
            self._end_round(name, waiting.pop(name), heard[name])

    def _send(self, name: str, among: list[str] | None) -> None:
        run, head, *_ = self.members[name]
        with in_cluster(name):
            messages = head.publish(run.current, among)
        for receiver, message in messages.items():
            self._traffic.sent[name] += len(message)
            chance = generator(self._settings.seed, f"message {name!r} {receiver!r}", head.state.sequence).random()
            if chance >= self._network.message_loss and not self._is_down(receiver):
                ignored = len((other := self.members[receiver].head).state.ignored)
                other.receive(message)
                for problem in other.state.ignored[ignored:]:
                    warn(f"cluster {receiver} ignored a message {problem}")

    def _end_round(self, name: str, row: Row, heard: int | None) -> None:
        member, distance = self.members[name], None if heard is None else self._distance(name)
        own: dict[str, Any] = {
            "heard": heard,
            "consensus_distance": distance,
            "bytes_to_heads": self._traffic.sent[name],
        }
        with in_cluster(name):
            member.run.end_round(row | own | {"cluster": name}, self._callbacks[name])

    def _distance(self, name: str) -> float | None:
        """From the mass-weighted mean of its family's live heads."""
        family, own = self.members[name].head.place.family, self.members[name].run.current.weights
        kin = [
            each
            for other, each in self.members.items()
            if each.head.place.family == family and not self._is_down(other)
        ]
        apart = sum((each.head.place.mass * (each.run.current.weights - own) for each in kin), 0 * own)
        return float(apart.norm()) / sum(each.head.place.mass for each in kin) if len(kin) > 1 else None

    def _returning(self, live: list[str], is_idle: bool) -> str | None:
        """A head is back once another has had the rounds that it misses, or nobody else has any left."""
        furthest = max(map(self._round_of, live), default=0)
        for name, member in self.members.items():
            if name not in live and (rounds := member.outages[self._traffic.outages[name]].rounds):
                back = self._round_of(name) + rounds
                if back < self._settings.rounds and (is_idle or furthest > back):
                    return name
        return None

    def _revive(self, name: str, live: list[str]) -> None:
        """It has its model, privacy counts and sequence number, but no trip or message from before."""
        traffic, (run, head, _, outages) = self._traffic, self.members[name]
        run.restart(min(map(self._time, live), default=0.0))
        head.state.inbox, head.state.is_behind = {}, True
        traffic.missed[name] += outages[traffic.outages[name]].rounds or 0
        traffic.outages[name] += 1

    def _is_down(self, name: str) -> bool:
        return self._fails_after(name, len(self.members[name].run.history))

    def _fails_after(self, name: str, own_round: int) -> bool:
        to_come = self.members[name].outages[self._traffic.outages[name] :]
        return bool(to_come) and own_round + self._traffic.missed[name] >= to_come[0].after

    def _round_of(self, name: str) -> int:
        """As if it had missed none."""
        return self.members[name].run.progress.server.version + self._traffic.missed[name]

    def _time(self, name: str) -> float:
        return self.members[name].run.progress.trips.now

"""A head's dealings with its neighbours. Like the server, it has no I/O, clock or threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedweave.clusters.messages import Message
from fedweave.core.flat import Snapshot
from fedweave.core.parts import Rule
from fedweave.core.stored import storable
from fedweave.core.updates import Course, Updates

_WEIGHTS, _ANCHOR, _PREDICTIONS, _BUFFER = "weights", "anchor", "predictions", "buffer "


class Student(Protocol):
    """A head's model on the public rows."""

    basis: str
    blank: Tensor
    """Zeros in the form of its predictions."""

    def predict(self, model: Snapshot) -> Tensor: ...

    def distil(self, model: Snapshot, target: Tensor, exchange: int) -> Snapshot: ...


class Place(NamedTuple):
    """Where a head stands in the network."""

    name: str
    family: str
    basis: str
    mass: float
    kin: Sequence[str]
    """Its neighbours of the same family."""
    others: Sequence[str]


@storable
@dataclass
class HeadState:
    anchor: Snapshot
    """Under a rule, the model after the last exchange."""
    sequence: int = 0
    exchanges: int = 0
    inbox: dict[str, Message] = field(default_factory=dict)
    """Each neighbour's newest message, until it is used."""
    newest: dict[str, int] = field(default_factory=dict)
    of_rule: Any = None
    is_behind: bool = False
    """Its model is old, so at its next exchange it only listens."""
    ignored: list[str] = field(default_factory=list)


def gossip_weight(mass: float, degree: int, other_mass: float, other_degree: int) -> float:
    """Metropolis' weight, for masses that differ. Exchanges both ways keep the mass-weighted mean."""
    return min(1 / (1 + degree), other_mass / (mass * (1 + other_degree)))


class Head:
    """At an exchange, a runtime sends what `publish` gives, and goes on from what `mix` makes of the model."""

    def __init__(
        self, place: Place, state: HeadState, groups: Sequence[slice], student: Student | None, rule: Rule | None
    ) -> None:
        self.place, self.state = place, state
        self._groups, self._student, self._rule = groups, student, rule

    def publish(self, model: Snapshot, among: Sequence[str] | None = None) -> dict[str, bytes]:
        """By neighbour: the weights for its family, and predictions for the others."""
        place, messages = self.place, dict[str, bytes]()
        if self.state.is_behind:
            return messages
        self.state.sequence += 1
        kin, others = ([name for name in each if among is None or name in among] for each in (place.kin, place.others))
        if kin:
            messages |= dict.fromkeys(kin, self._message(place.basis, self._tensors(model)).to_bytes())
        if others and (student := self._student):
            tensors = {_PREDICTIONS: student.predict(model)}
            messages |= dict.fromkeys(others, self._message(student.basis, tensors).to_bytes())
        return messages

    def receive(self, content: bytes, bearer: str | None = None) -> None:
        """A message that does not fit is noted in `state.ignored`, and a repeated or older one is passed over.

        `bearer` is who is known to have sent it.
        """
        state, place, sender = self.state, self.place, bearer or "someone"
        try:
            if (message := Message.from_bytes(content)).sender != (sender := bearer or message.sender):
                raise ValueError("it claims to be another head's")
            if sender in place.kin:
                message.check(place.basis, self._tensors(state.anchor))
            elif sender in place.others and self._student:
                message.check(self._student.basis, {_PREDICTIONS: self._student.blank})
            else:
                raise ValueError("that is no neighbour")
        except ValueError as error:
            state.ignored.append(f"from {sender:.100}: {error}")
            return
        if message.sequence > state.newest.get(sender, 0):
            state.inbox[sender], state.newest[sender] = message, message.sequence

    def mix(self, model: Snapshot) -> Snapshot:
        """It never waits: a neighbour with no unused message is absent."""
        state, place = self.state, self.place
        kin, others = (
            [state.inbox[name] for name in each if name in state.inbox] for each in (place.kin, place.others)
        )
        model = self._by_rule(model, kin, self._rule) if self._rule else self._gossip(model, kin)
        if others and (student := self._student):
            everyone = [self._message(student.basis, {_PREDICTIONS: student.predict(model)}), *others]
            model = student.distil(model, _means(everyone)[_PREDICTIONS], state.exchanges)
        state.inbox, state.is_behind, state.exchanges = {}, False, state.exchanges + 1
        return model

    def _gossip(self, model: Snapshot, kin: list[Message]) -> Snapshot:
        """An absent neighbour's share stays with this head."""
        mass, degree = self.place.mass, len(self.place.kin)
        shares = [gossip_weight(mass, degree, each.mass, each.degree) for each in kin]
        return _snapshot(_moved(self._tensors(model), kin, shares), model) if kin else model

    def _by_rule(self, model: Snapshot, kin: list[Message], rule: Rule) -> Snapshot:
        """Heads that have the same messages end with the same bits."""
        own = [] if self.state.is_behind and kin else [self._message(self.place.basis, self._tensors(model))]
        everyone = sorted([*own, *kin], key=lambda each: each.sender)
        means, anchors = _means(everyone), [each.tensors[_ANCHOR] for each in everyone]
        if not all(torch.equal(each, anchors[0]) for each in anchors):  # a message was missed, so states differ too
            self.state.of_rule = None
        matrix = torch.stack([each.tensors[_ANCHOR] - each.tensors[_WEIGHTS] for each in everyone])
        course = Course(np.arange(len(everyone)), steps=self.state.exchanges)
        updates = Updates(matrix, [each.mass for each in everyone], groups=self._groups, course=course)
        direction, self.state.of_rule = rule(updates, self.state.of_rule)
        self.state.anchor = _snapshot(means | {_WEIGHTS: means[_ANCHOR].sub(direction, alpha=rule.server_lr)}, model)
        return self.state.anchor

    def _tensors(self, model: Snapshot) -> dict[str, Tensor]:
        buffers = {_BUFFER + name: each for name, each in model.buffers.items() if each.is_floating_point()}
        return {_WEIGHTS: model.weights} | buffers | ({_ANCHOR: self.state.anchor.weights} if self._rule else {})

    def _message(self, basis: str, tensors: dict[str, Tensor]) -> Message:
        place = self.place
        return Message(place.name, self.state.sequence, place.family, place.mass, len(place.kin), basis, tensors)


def _moved(own: Mapping[str, Tensor], others: Sequence[Message], shares: Sequence[float]) -> dict[str, Tensor]:
    """Each tensor, so much of the way toward each of the others'. What all agree on stays exactly as it is."""
    moved = {name: tensor.clone() for name, tensor in own.items()}
    for message, share in zip(others, shares, strict=True):
        for name, tensor in moved.items():
            tensor.add_((message.tensors[name] - own[name]).nan_to_num_(0, 0, 0), alpha=share)
    return moved


def _means(messages: Sequence[Message]) -> dict[str, Tensor]:
    total = sum(each.mass for each in messages)
    return _moved(messages[0].tensors, messages[1:], [each.mass / total for each in messages[1:]])


def _snapshot(tensors: Mapping[str, Tensor], model: Snapshot) -> Snapshot:
    """Integer buffers stay the model's own."""
    return Snapshot(tensors[_WEIGHTS], {name: tensors.get(_BUFFER + name, own) for name, own in model.buffers.items()})

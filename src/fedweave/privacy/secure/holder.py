"""A key holder's part in a secure sum. It never sees a vector."""

from typing import NamedTuple

import numpy as np

from fedweave.core.files import Journal
from fedweave.privacy.entropy import KEY_BYTES, Stream
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.uploads import APPROVAL, MASK_KEYS, MASKS, Statement, batch_digest, is_balanced
from fedweave.privacy.secure.wire import Bytes, Keys, Refusal, digest, number, number_in, pack, seal, unpack, verify


class _Ticket(NamedTuple):
    trip: bytes
    weight: float
    keys: dict[int, bytes]
    """By group."""


class KeyHolder:
    """It lets a trip into one batch only. Otherwise the server could subtract the sums of batches that overlap.

    One that can restart needs a `journal`, or it would forget which trips it has let in.
    """

    def __init__(self, terms: bytes, keys: Keys, journal: Journal | None = None) -> None:
        self._terms, self._keys, self._journal = Terms.model_validate_json(terms), keys, journal
        if keys.public.hex() not in self._terms.holders:
            raise Refusal("the terms do not name this key holder")
        self._index = self._terms.holders.index(keys.public.hex())
        self._registry: dict[int, bytes] = {}
        self._tickets: dict[int, _Ticket] = {}  # each client's latest
        self._batch_of: dict[bytes, bytes] = {}
        for batch, *trips in journal.entries() if journal else ():
            self._batch_of |= dict.fromkeys(map(bytes.fromhex, trips), bytes.fromhex(batch))

    def register(self, client: int, public: bytes) -> None:
        """The key must not come from the server, which could then fill a batch with clients of its own."""
        if self._registry.setdefault(client, public) != public:
            raise Refusal(f"client {client} is registered with another key")

    def admit(self, ticket: bytes) -> None:
        """Check an upload as it arrives, so that a bad one is dropped before it spoils a batch."""
        signed, signature, envelope = unpack(ticket, 3)
        statement, groups = Statement.read(signed, signature, self._terms, self._registry), self._own_groups
        if digest(envelope) != statement.envelopes[self._index]:
            raise Refusal(f"the envelope is not the one that client {statement.client} signed")
        opened = self._keys.open(MASK_KEYS, envelope, statement.header + number(self._index))
        keys = list(map(bytes, unpack(opened, len(groups))))
        if any(len(key) != KEY_BYTES for key in keys):
            raise Refusal("the message is malformed")
        self._tickets[statement.client] = _Ticket(
            statement.trip, statement.weight, dict(zip(groups, keys, strict=True))
        )

    def approve(self, proposal: bytes) -> bytes:
        batch, tickets = self._checked(proposal)
        self._bind(batch, tickets)
        return self._keys.sign(APPROVAL, batch)

    def release(self, request: bytes) -> bytes:
        """For the groups asked for, the sums of a batch's masks, which only the server can read."""
        terms, (proposal, approvals, asked) = self._terms, unpack(request, 3)
        batch, tickets = self._checked(proposal)
        signatures = {at: each for at, each in enumerate(unpack(approvals, len(terms.holders))) if len(each)}
        for holder, signature in signatures.items():
            verify(terms.key_of(holder), APPROVAL, batch, signature)
        if len(signatures) < terms.threshold:
            raise Refusal(f"the batch has {len(signatures)} approvals, and needs {terms.threshold}")
        groups = list(map(number_in, unpack(asked)))
        if len(set(groups).intersection(self._own_groups)) < len(groups):
            raise Refusal("the request is for a group that this key holder is not in, or for one twice")
        self._bind(batch, tickets)
        total = np.zeros(terms.length, "<u4")
        for key in (ticket.keys[group] for ticket in tickets for group in groups):
            Stream(key).add_to(total)
        envelope = seal(bytes.fromhex(terms.server), MASKS, total.view(np.uint8).data, context := pack(batch, asked))
        return pack(envelope, self._keys.sign(MASKS, context + digest(envelope)))

    @property
    def _own_groups(self) -> list[int]:
        return self._terms.groups_of(self._index)

    def _checked(self, proposal: Bytes) -> tuple[bytes, list[_Ticket]]:
        terms, entries = self._terms, [unpack(entry, 2) for entry in unpack(proposal)]
        trips = {number_in(client): bytes(trip) for client, trip in entries}
        if len(trips) < len(entries):
            raise Refusal("the batch has a client twice")
        if not terms.least <= len(trips) <= terms.most:
            raise Refusal(f"a batch needs {terms.least:,} to {terms.most:,} clients, not {len(trips):,}")
        for client, trip in trips.items():
            if client not in self._tickets or self._tickets[client].trip != trip:
                raise Refusal(f"the batch has an upload of client {client} that was not admitted")
        batch, tickets = batch_digest(terms, list(trips.values())), [self._tickets[client] for client in trips]
        if any(self._batch_of.get(trip, batch) != batch for trip in trips.values()):
            raise Refusal("the batch has an upload that is already in another batch")
        if not is_balanced([ticket.weight for ticket in tickets]):
            raise Refusal("one upload has over half of the batch's weight")
        return batch, tickets

    def _bind(self, batch: bytes, tickets: list[_Ticket]) -> None:
        """On the disk before any answer leaves."""
        if self._journal and tickets[0].trip not in self._batch_of:
            self._journal.append([batch.hex(), *(ticket.trip.hex() for ticket in tickets)])
        self._batch_of |= {ticket.trip: batch for ticket in tickets}

"""The server's part in a secure sum. It relays between the clients and the key holders."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.uploads import APPROVAL, MASKS, Statement, batch_digest
from fedweave.privacy.secure.wire import Keys, Refusal, digest, number, pack, unpack, verify


class Collector:
    """For each batch: `accept` the uploads, `propose`, make `requests` of approvals, and `unmask` the answers."""

    def __init__(self, terms: bytes, keys: Keys) -> None:
        self._terms, self._keys = Terms.model_validate_json(terms), keys
        self._registry: dict[int, bytes] = {}
        self._waiting: dict[int, tuple[bytes, np.ndarray]] = {}
        self._seen: set[bytes] = set()
        self._proposal, self._batch, self._total = b"", b"", np.empty(0, "<u4")
        self._asked: dict[int, bytes] = {}

    def register(self, client: int, public: bytes) -> None:
        self._registry[client] = public

    def accept(self, upload: bytes) -> list[bytes]:
        """Keep a masked vector. Returns a ticket for each key holder to admit."""
        terms = self._terms
        vector, signed, signature, *envelopes = unpack(upload, 3 + len(terms.holders))
        statement = Statement.read(signed, signature, terms, self._registry)
        if list(map(digest, (vector, *envelopes))) != [statement.vector, *statement.envelopes]:
            raise Refusal(f"the upload is not the one that client {statement.client} signed")
        if len(vector) != 4 * terms.length:
            raise Refusal(f"client {statement.client}'s vector has {len(vector):,} bytes, not {4 * terms.length:,}")
        if statement.trip in self._seen:
            raise Refusal(f"client {statement.client}'s upload is a replay")
        self._seen.add(statement.trip)
        self._waiting[statement.client] = statement.trip, np.frombuffer(vector, "<u4")
        return [pack(signed, signature, envelope) for envelope in envelopes]

    def drop(self, clients: Collection[int]) -> None:
        """Forget these clients' uploads, which will be in no batch."""
        for client in clients:
            self._waiting.pop(client, None)

    def propose(self, clients: Sequence[int]) -> bytes:
        """From now on these uploads are this batch's, whether or not it is ever unmasked."""
        if missing := set(clients) - self._waiting.keys():
            raise Refusal(f"client {min(missing)} has no upload that waits for a batch")
        trips, self._total = [self._waiting[client][0] for client in clients], np.zeros(self._terms.length, "<u4")
        for client in set(clients):
            self._total += self._waiting.pop(client)[1]
        self._proposal = pack(*(pack(number(client), trip) for client, trip in zip(clients, trips, strict=True)))
        self._batch, self._asked = batch_digest(self._terms, trips), {}
        return self._proposal

    def requests(self, approvals: Mapping[int, bytes], among: Collection[int] | None = None) -> dict[int, bytes]:
        """By holder, what to ask of it. If one then fails to answer, ask again `among` the others."""
        terms, shares = self._terms, dict[int, list[bytes]]()
        for holder, signature in approvals.items():
            self.check_approval(holder, signature)
        present = set(approvals if among is None else among)
        if (count := min(len(approvals), len(present))) < terms.threshold:
            raise Refusal(f"{count} key holders answer, and the sum needs {terms.threshold}")
        for at, group in enumerate(terms.groups):
            least_busy = min(sorted(present.intersection(group)), key=lambda holder: len(shares.get(holder, ())))
            shares.setdefault(least_busy, []).append(number(at))
        self._asked = {holder: pack(*groups) for holder, groups in shares.items()}
        shown = pack(*(approvals.get(holder, b"") for holder in range(len(terms.holders))))
        return {holder: pack(self._proposal, shown, asked) for holder, asked in self._asked.items()}

    def unmask(self, answers: Mapping[int, bytes]) -> np.ndarray:
        """The batch's sum, right to within one part in `scale` for each client."""
        if not self._asked or answers.keys() != self._asked.keys():
            raise Refusal("the sum needs an answer from every key holder that was asked")
        total = self._total.copy()
        for holder, answer in answers.items():
            total -= self.masks_in(holder, answer)
        return total.view("<i4") / self._terms.scale

    def check_approval(self, holder: int, signature: bytes) -> None:
        verify(self._terms.key_of(holder), APPROVAL, self._batch, signature)

    def masks_in(self, holder: int, answer: bytes) -> np.ndarray:
        (envelope, signature), context = unpack(answer, 2), pack(self._batch, self._asked[holder])
        verify(self._terms.key_of(holder), MASKS, context + digest(envelope), signature)
        if len(masks := self._keys.open(MASKS, envelope, context)) != self._total.nbytes:
            raise Refusal("the message is malformed")
        return np.frombuffer(masks, "<u4")

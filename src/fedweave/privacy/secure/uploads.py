"""What a client signs, and what makes a batch of uploads safe to add up."""

import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.wire import Bytes, Refusal, digest, pack, unpack, verify

UPLOAD, MASK_KEYS, APPROVAL, MASKS = "an upload", "mask keys", "an approval", "a sum of masks"

LEAST_WEIGHT = 0.01
"""Under a smaller discount, an update could round to zero and still fill a place in a batch."""

_HEADER = struct.Struct("<32sQ16sd")


def new_header(terms: Terms, client: int, weight: float) -> bytes:
    return _HEADER.pack(terms.digest, client, os.urandom(16), weight)


def statement_of(header: bytes, vector: Bytes, envelopes: Sequence[Bytes]) -> bytes:
    return pack(header, digest(vector), *map(digest, envelopes))


class Statement(NamedTuple):
    """A checked one."""

    trip: bytes
    """Its digest, which names the upload. Nobody can choose that to match another's."""
    header: bytes
    client: int
    weight: float
    vector: bytes
    envelopes: list[bytes]
    """The digests of the masked vector and of each holder's envelope."""

    @classmethod
    def read(cls, statement: Bytes, signature: Bytes, terms: Terms, registry: Mapping[int, bytes]) -> Self:
        header, vector, *envelopes = map(bytes, unpack(statement, 2 + len(terms.holders)))
        if len(header) != _HEADER.size:
            raise Refusal("the message is malformed")
        agreed, client, _, weight = _HEADER.unpack(header)
        if client not in registry:
            raise Refusal(f"client {client} is not registered")
        verify(registry[client], UPLOAD, statement, signature)
        if agreed != terms.digest:
            raise Refusal(f"client {client}'s upload is for another run, purpose or terms")
        if not LEAST_WEIGHT <= weight <= 1:  # NaN or a negative weight would slip through the rule on weights
            raise Refusal(f"client {client}'s weight must lie from {LEAST_WEIGHT} to 1, not {weight}")
        return cls(digest(statement), header, client, weight, vector, envelopes)


def is_balanced(weights: Sequence[float]) -> bool:
    """Whether none is over half of the total. A server could otherwise shrink all but one, by lying about time."""
    return 2 * max(weights) <= math.fsum(weights)


def batch_digest(terms: Terms, trips: Sequence[bytes]) -> bytes:
    return digest(pack(terms.digest, *sorted(trips)))

"""A client's part in a secure sum."""

import os

import numpy as np

from fedweave.privacy.entropy import KEY_BYTES, Stream
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.uploads import MASK_KEYS, UPLOAD, new_header, statement_of
from fedweave.privacy.secure.wire import Keys, Refusal, number, pack, seal


class Sender:
    def __init__(self, terms: bytes, client: int, keys: Keys, uploads: int = 0) -> None:
        """`uploads` are those that it has made in this run."""
        self._terms, self._client, self._keys, self.uploads = Terms.model_validate_json(terms), client, keys, uploads

    def upload(self, values: np.ndarray, weight: float = 1.0, noise: Stream | None = None) -> bytes:
        """`values` must already be clipped, and multiplied by `weight`, the discount for staleness."""
        terms = self._terms
        if values.shape != (terms.length,) or not np.isfinite(values).all():
            raise ValueError(f"expected {terms.length:,} finite values, but got shape {values.shape} or others")
        if terms.turns is not None and self.uploads >= terms.turns:
            raise Refusal(f"client {self._client} has made all {terms.turns:,} uploads that its budget allows")
        self.uploads += 1
        vector = np.empty(terms.length, "<i4")  # cutting toward zero never makes a vector longer
        np.multiply(values.clip(-terms.bound, terms.bound), terms.scale, vector, dtype=np.float64, casting="unsafe")
        if terms.deviation:
            vector += (noise or Stream.fresh()).discrete_gaussian(terms.length, terms.sigma)
        header, keys = new_header(terms, self._client, weight), [os.urandom(KEY_BYTES) for _ in terms.groups]
        for key in keys:
            Stream(key).add_to(vector.view("<u4"))
        envelopes = [
            seal(terms.key_of(at), MASK_KEYS, pack(*(keys[each] for each in terms.groups_of(at))), header + number(at))
            for at in range(len(terms.holders))
        ]
        statement = statement_of(header, vector.data, envelopes)
        return pack(vector.data, statement, self._keys.sign(UPLOAD, statement), *envelopes)

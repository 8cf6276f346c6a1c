"""The protocol's messages as bytes, and the signatures and envelopes in them."""

import hashlib
import struct
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

Bytes = bytes | memoryview

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_NUMBER = struct.Struct("<Q")
_MOST_FIELDS = 2_000_000


class Refusal(ValueError):
    """A party will not act on a message, for the reason given. Its state is as before."""


def pack(*fields: Bytes) -> bytes:
    """Each field after its length, so that no two lists give the same bytes."""
    return b"".join(part for field in fields for part in (number(memoryview(field).nbytes), field))


def unpack(message: Bytes, count: int | None = None) -> list[memoryview]:
    view, fields, at = memoryview(message), list[memoryview](), 0
    while at + _NUMBER.size <= len(view) and len(fields) < (count or _MOST_FIELDS):
        first, at = at + _NUMBER.size, at + _NUMBER.size + _NUMBER.unpack_from(view, at)[0]
        fields.append(view[first:at])
    if at != len(view) or count not in (None, len(fields)):
        raise Refusal("the message is malformed")
    return fields


def number(value: int) -> bytes:
    return _NUMBER.pack(value)


def number_in(field: Bytes) -> int:
    if len(field) != _NUMBER.size:
        raise Refusal("the message is malformed")
    return _NUMBER.unpack(field)[0]


def digest(content: Bytes) -> bytes:
    return hashlib.sha256(content).digest()


class Keys(NamedTuple):
    """A party's private keys. Every signature and envelope names its `use`, so that none passes for another."""

    signing: Ed25519PrivateKey
    opening: X25519PrivateKey

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate(), X25519PrivateKey.generate())

    @property
    def public(self) -> bytes:
        """What the party registers with the others, by a way that the server does not control."""
        return self.signing.public_key().public_bytes_raw() + self.opening.public_key().public_bytes_raw()

    def sign(self, use: str, content: Bytes) -> bytes:
        return self.signing.sign(_for(use, content))

    def open(self, use: str, envelope: Bytes, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(envelope, self.opening, info=_for(use, context))
        except InvalidTag, ValueError:
            raise Refusal(f"the envelope of {use} does not open") from None


def verify(public: bytes, use: str, content: Bytes, signature: Bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(public[:32]).verify(signature, _for(use, content))
    except InvalidSignature, ValueError:
        raise Refusal(f"the signature on {use} is forged") from None


def seal(public: bytes, use: str, content: Bytes, context: bytes) -> bytes:
    return _SUITE.encrypt(content, X25519PublicKey.from_public_bytes(public[32:]), info=_for(use, context))


def _for(use: str, content: Bytes) -> bytes:
    return pack(b"fedweave secure sum 1", use.encode(), content)

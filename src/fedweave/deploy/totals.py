"""Adding up sites' moments exactly, under masks that cancel in the total."""

import hashlib
from collections.abc import Mapping, Sequence
from fractions import Fraction

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from fedweave.data.preprocessing import Moments
from fedweave.privacy.secure.terms import LEAST_BATCH
from fedweave.privacy.secure.wire import Keys, pack

_FIELD = 64  # bytes
_ONE, _BIAS = 1 << 160, 1 << 480  # a bias keeps every field positive, so that none borrows from the next
_MOMENT_BYTES = 3 * _FIELD


def fewest_founders(sites: int) -> int:
    return min(sites, LEAST_BATCH)


def masked(moments: Sequence[Moments], keys: Keys, founders: Sequence[bytes], context: bytes) -> bytes:
    """Each pair of founders shares a mask, which one adds and the other subtracts."""
    sums = [
        (rows, rows * Fraction(mean), rows * (Fraction(spread) + Fraction(mean) ** 2)) for rows, mean, spread in moments
    ]
    if any(abs(squares) * _ONE >= _BIAS for _, _, squares in sums):
        raise ValueError("a column's values are too large to add up; scale them down")
    plain = b"".join((round(value * _ONE) + _BIAS).to_bytes(_FIELD) for three in sums for value in three)
    total = int.from_bytes(plain)
    for other in (each for each in founders if each != keys.public):
        shared = keys.opening.exchange(X25519PublicKey.from_public_bytes(other[32:]))
        mask = int.from_bytes(hashlib.shake_256(pack(b"fedweave totals 1", shared, context)).digest(len(plain)))
        total += mask if keys.public < other else -mask
    return (total % (1 << 8 * len(plain))).to_bytes(len(plain))


def unmasked(blocks: Mapping[str, bytes]) -> list[Moments]:
    """From every founder's block, by its name."""
    size = len(first := next(iter(blocks.values())))
    if odd := [name for name, block in blocks.items() if len(block) != len(first) or size % _MOMENT_BYTES]:
        raise ValueError(f"the sums of {odd[0]} have another length than the others'")
    total, moments = (sum(map(int.from_bytes, blocks.values())) % (1 << 8 * size)).to_bytes(size), []
    values = (
        Fraction(int.from_bytes(total[at : at + _FIELD]) - len(blocks) * _BIAS, _ONE) for at in range(0, size, _FIELD)
    )
    for rows, plain, squares in zip(values, values, values, strict=True):
        if rows.denominator != 1 or not 0 <= rows < 1 << 63:
            raise ValueError("the sites' sums do not add up, so one has other keys than its card, or sent a wrong one")
        mean = plain / (rows or 1)
        moments.append(Moments(int(rows), float(mean), max(float(squares / (rows or 1) - mean**2), 0.0)))
    return moments

"""Random numbers that nobody can predict: ChaCha20's key stream, under a key from the operating system."""

import hashlib
import math
import os
from collections.abc import Iterator

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

KEY_BYTES = 32

_BLOCK = 1 << 14  # values that are made at a time, so that their intermediates stay in a core's cache
_ZEROS = memoryview(bytes(16 * _BLOCK))


class Stream:
    def __init__(self, key: bytes) -> None:
        """A key must serve only once, since the nonce is always zero."""
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()

    @classmethod
    def fresh(cls, seed: int | None = None, *purpose: object) -> Stream:
        """With a seed it repeats, and so is no secret."""
        return cls(os.urandom(KEY_BYTES) if seed is None else hashlib.sha256(repr((seed, *purpose)).encode()).digest())

    def add_to(self, words: np.ndarray) -> None:
        """Add it, as little-endian 32-bit words, modulo 2³²."""
        drawn = np.empty(min(len(words), 4 * _BLOCK), "<u4")
        for block in _blocks(words, 4 * _BLOCK):
            block += self._fill(drawn[: len(block)])

    def uniform(self, count: int) -> np.ndarray:
        """Above 0 and at most 1, in steps of 2⁻⁵³."""
        values = np.empty(count)
        for block in _blocks(values, 2 * _BLOCK):
            np.multiply((self._fill(np.empty(len(block), "<u8")) >> 11).view(np.int64) + 1, 2.0**-53, out=block)
        return values

    def normal(self, count: int, deviation: float) -> np.ndarray:
        """By Box and Muller's transform, in float64."""
        values = np.empty(count + count % 2)
        for block in _blocks(values, 2 * _BLOCK):
            radius, angle = self.uniform(len(block)).reshape(2, -1)
            radius, turn = np.sqrt(np.log(radius) * (-2 * deviation**2)), torch.from_numpy(angle * math.tau)
            for half, wave in zip(block.reshape(2, -1), (turn.cos(), turn.sin()), strict=True):
                np.multiply(radius, wave.numpy(), out=half)
        return values[:count]

    def discrete_gaussian(self, count: int, sigma: float) -> np.ndarray:
        """Integers with chances in proportion to `exp(-x² / 2 sigma²)`, after Canonne et al., arXiv 2004.00010."""
        scale, values, done = math.floor(sigma) + 1, np.empty(count, np.int32), 0
        while done < count:
            tries = min(2 * (count - done), _BLOCK)
            proposal, verdict = np.log(self.uniform(2 * tries)).reshape(2, -1)
            size, sign = np.floor(proposal * -scale), (self._fill(np.empty(tries, np.int8)) >> 7) | 1
            # The discrete Laplace has one zero, not one for each sign.
            is_kept = (np.square(size - sigma**2 / scale) <= verdict * (-2 * sigma**2)) & (size + sign != -1)
            kept = (size * sign).compress(is_kept)[: count - done]
            values[done : done + len(kept)], done = kept, done + len(kept)
        return values

    def _fill(self, values: np.ndarray) -> np.ndarray:
        self._cipher.update_into(_ZEROS[: values.nbytes], values.view(np.uint8).data)
        return values


def _blocks(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (values[first : first + size] for first in range(0, len(values), size))

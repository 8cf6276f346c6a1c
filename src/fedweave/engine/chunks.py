"""Cutting a cohort into shares of work."""

from collections.abc import Sequence

import numpy as np

CHUNKS = 24
_LARGEST_CHUNK = 1024  # rows, unless one client has more


def cut(sizes: np.ndarray, least: int = CHUNKS) -> tuple[np.ndarray, list[slice]]:
    """The clients from largest to smallest, cut by their sizes alone into `least` chunks or more, as far as they go.

    Empty clients are in no chunk. The last chunks are the smallest, so that the cores finish together.
    """
    order = np.argsort(-sizes, kind="stable")
    ends = np.cumsum(sizes[order])
    total, chunks, first, done = int(ends[-1]), [], 0, 0
    while done < total:
        share = min(total / least, _LARGEST_CHUNK, (total - done) / 4)
        last = int(np.searchsorted(ends, done + share))
        chunks.append(slice(first, last + 1))
        first, done = last + 1, int(ends[last])
    return order, chunks


def branches(rows: Sequence[int], workers: int, longest: int | None = None) -> list[range]:
    """Neighbouring chunks, of these sizes, for one worker to take together.

    Each is a whole branch of the tree along which sums are added, so a worker can add its own up. None has more
    than a worker's share of what is left, or more than the `longest` number of chunks, unless it is a single one.
    """
    before, found, first = [0, *np.cumsum(rows).tolist()], [], 0
    while first < len(rows):
        most, length = before[first] + (before[-1] - before[first]) / workers, 1
        room = min(len(rows) - first, len(rows) if longest is None else longest)
        while first % (2 * length) == 0 and 2 * length <= room and before[first + 2 * length] <= most:
            length *= 2
        found.append(range(first, first + length))
        first += length
    return found

"""The two passes over a matrix of updates that geometric rules need, on all cores and without copying it."""

from collections.abc import Sequence

import numpy as np

from fedweave.core.cores import TreeSum, use_cores

_BLOCK_VALUES = 1 << 16  # a float64 block stays in a core's own cache
_BLOCKS_PER_PIECE = 8


def _block_width(rows: int) -> int:
    return max(512, _BLOCK_VALUES // rows // 64 * 64)


def _cut(columns: slice, width: int) -> list[slice]:
    return [slice(at, min(at + width, columns.stop)) for at in range(columns.start, columns.stop, width)]


def _pieces(groups: Sequence[slice], rows: int) -> list[tuple[int, int, slice]]:
    """Each group's columns in shares of work: (group, number within the group, columns)."""
    width = _block_width(rows) * _BLOCKS_PER_PIECE
    return [(at, number, piece) for at, group in enumerate(groups) for number, piece in enumerate(_cut(group, width))]


def gram_matrices(matrix: np.ndarray, groups: Sequence[slice], extra: np.ndarray | None = None) -> list[np.ndarray]:
    """Per group of columns, the rows' inner products in float64. `extra` counts as one more row."""
    rows = len(matrix) + (extra is not None)
    width, pieces = _block_width(rows), _pieces(groups, rows)
    counts = {group: number + 1 for group, number, _ in pieces}
    sums = [TreeSum(counts[group]) for group in range(len(groups))]

    def multiply(_: int, piece: tuple[int, int, slice]) -> None:
        group, number, columns = piece
        gram, space = np.zeros((rows, rows)), np.empty(rows * width)
        for part in _cut(columns, width):
            block = space[: rows * (part.stop - part.start)].reshape(rows, -1)
            block[: len(matrix)] = matrix[:, part]
            if extra is not None:
                block[-1] = extra[part]
            gram += block @ block.T  # NumPy sees the symmetry and does half the work
        sums[group].add(number, gram)

    with use_cores() as cores:
        cores.share(multiply, pieces)
    return [group.total for group in sums]


def weighted_rows(matrix: np.ndarray, groups: Sequence[slice], coefficients: Sequence[np.ndarray]) -> np.ndarray:
    """Per group of columns, the sum of rows times that group's coefficients, in the wider of their types."""
    result = np.empty(matrix.shape[1], matrix.dtype)

    def combine(_: int, piece: tuple[int, int, slice]) -> None:
        group, _, columns = piece
        result[columns] = coefficients[group] @ matrix[:, columns]

    with use_cores() as cores:
        cores.share(combine, _pieces(groups, len(matrix)))
    return result

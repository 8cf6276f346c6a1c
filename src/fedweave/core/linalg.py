"""The two passes over a matrix of updates that geometric rules need, on all cores and without copying it."""

from collections.abc import Sequence

import numpy as np

from fedweave.core.cores import TreeSum, use_cores

_PIECE_VALUES = 1 << 19
_NARROWEST_PIECE = 4096


def _pieces(groups: Sequence[slice], rows: int) -> list[tuple[int, int, slice]]:
    """Each group's columns in shares of work: (group, number within the group, columns)."""
    width = max(_NARROWEST_PIECE, _PIECE_VALUES // rows // 64 * 64)
    return [
        (at, number, slice(first, min(first + width, group.stop)))
        for at, group in enumerate(groups)
        for number, first in enumerate(range(group.start, group.stop, width))
    ]


def gram_matrices(matrix: np.ndarray, groups: Sequence[slice], extra: np.ndarray | None = None) -> list[np.ndarray]:
    """Per group of columns, the rows' inner products in float64. `extra` counts as one more row."""
    from fedweave.core.gram import gram_of  # worker processes never need Numba, and start sooner without it

    matrix, pieces = np.ascontiguousarray(matrix), _pieces(groups, len(matrix))
    below = matrix[:0] if extra is None else np.ascontiguousarray(extra[None], matrix.dtype)
    counts = {group: number + 1 for group, number, _ in pieces}
    sums = [TreeSum(counts[group]) for group in range(len(groups))]

    def multiply(_: int, piece: tuple[int, int, slice]) -> None:
        group, number, columns = piece
        sums[group].add(number, gram_of(matrix, below, columns))

    with use_cores() as cores:
        cores.share(multiply, pieces)
    return [np.tril(group.total) + np.tril(group.total, -1).T for group in sums]


def weighted_rows(matrix: np.ndarray, groups: Sequence[slice], coefficients: Sequence[np.ndarray]) -> np.ndarray:
    """Per group of columns, the sum of rows times that group's coefficients, in the wider of their types."""
    result = np.empty(matrix.shape[1], matrix.dtype)

    def combine(_: int, piece: tuple[int, int, slice]) -> None:
        group, _, columns = piece
        result[columns] = coefficients[group] @ matrix[:, columns]

    with use_cores() as cores:
        cores.share(combine, _pieces(groups, len(matrix)))
    return result

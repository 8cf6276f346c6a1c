"""The passes of `linalg` in torch, for a matrix on a GPU. They work in float64, on a few columns at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_PIECE_VALUES = 1 << 25
_STRIP = 512  # columns; one product of few long rows would leave most of the device idle


def _pieces(groups: Sequence[slice], rows: int) -> Iterator[tuple[int, slice]]:
    width = max(_PIECE_VALUES // rows // _STRIP, 1) * _STRIP
    for at, group in enumerate(groups):
        for first in range(group.start, group.stop, width):
            yield at, slice(first, min(first + width, group.stop))


def gram_matrices(matrix: Tensor, groups: Sequence[slice], extra: Tensor | None) -> list[np.ndarray]:
    rows = len(matrix) + (extra is not None)
    grams = matrix.new_zeros(len(groups), rows, rows, dtype=torch.float64)
    for at, columns in _pieces(groups, rows):
        width = columns.stop - columns.start
        block = grams.new_zeros(rows, -(-width // _STRIP) * _STRIP)
        block[: len(matrix), :width] = matrix[:, columns]
        if extra is not None:
            block[-1, :width] = extra[columns]
        strips = block.view(rows, -1, _STRIP).transpose(0, 1)
        grams[at] += (strips @ strips.mT).sum(0)
    return list((grams.tril() + grams.tril(-1).mT).cpu().numpy())


def weighted_rows(matrix: Tensor, groups: Sequence[slice], coefficients: Sequence[np.ndarray]) -> Tensor:
    factors, result = torch.tensor(np.array(coefficients, np.float64), device=matrix.device), matrix[0].clone()
    for at, columns in _pieces(groups, len(matrix)):
        result[columns] = factors[at] @ matrix[:, columns].double()
    return result


def middle_means(matrix: Tensor, cut: int) -> Tensor:
    rows, result = len(matrix), matrix[0].clone()
    for _, columns in _pieces([slice(0, len(result))], rows):
        result[columns] = matrix[:, columns].T.sort().values[:, cut : rows - cut].mean(1, dtype=torch.float64)
    return result


def row_products(matrix: Tensor, groups: Sequence[slice], vector: Tensor) -> tuple[np.ndarray, np.ndarray]:
    summed = matrix.new_zeros(len(groups), 2, len(matrix), dtype=torch.float64)
    for at, columns in _pieces(groups, len(matrix)):
        block = matrix[:, columns].double()
        summed[at] += torch.stack([block @ vector[columns].to(block), torch.linalg.vecdot(block, block)])
    products, squares = summed.cpu().numpy().transpose(1, 0, 2)
    return products, squares

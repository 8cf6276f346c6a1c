"""The shortest point among weighted sums of some vectors, found exactly by non-negative least squares."""

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import nnls

NEGLIGIBLE = 1e-12
"""An eigenvalue of a matrix of cosines that rounding alone can produce."""

_FIRM = 1e4  # the weight of a constraint among the squares, which leaves it off by about 1e-8
_PASSES = 30


def coordinates(gram: np.ndarray) -> np.ndarray:
    """Columns that have the inner products `gram`, with no more entries than there are columns."""
    values, vectors = eigh(gram, driver="evd")
    return np.sqrt(values.clip(0))[:, None] * vectors.T


def cosines_of(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which rows are not zero, their lengths, and their cosines."""
    usable = gram.diagonal() > 0
    lengths = np.sqrt(gram.diagonal()[usable])
    return usable, lengths, gram[np.ix_(usable, usable)] / np.outer(lengths, lengths)


def nearest_in_hull(points: np.ndarray) -> np.ndarray:
    """The shares, which sum to 1, of the shortest mix of these columns. Their lengths should be near 1 at most."""
    rows, count = points.shape
    shares = nnls(np.vstack([points, np.ones(count)]), np.eye(1, rows + 1, rows)[0], maxiter=_PASSES * count)[0]
    return shares / shares.sum()


def nearest_in_box(points: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """`nearest_in_hull`, with each share between its bounds.

    An upper bound needs a slack variable and few bind, so each joins the problem only once it has been broken.
    """
    (rows, count), capped = points.shape, np.zeros(len(lower), bool)
    while True:
        slack = int(capped.sum())
        problem = np.block(
            [
                [points, np.zeros((rows, slack))],
                [np.full((1, count), _FIRM), np.zeros((1, slack))],
                [_FIRM * np.eye(count)[capped], _FIRM * np.eye(slack)],
            ]
        )
        target = np.concatenate([-points @ lower, [_FIRM * (1 - lower.sum())], _FIRM * (upper - lower)[capped]])
        shares = lower + nnls(problem, target, maxiter=_PASSES * count)[0][:count]
        if not (broken := (shares > upper) & ~capped).any():
            return shares / shares.sum()
        capped |= broken

"""What a server step costs."""

import sys
from collections.abc import Iterator

from measuring import SYSTEMS, Target, figures_from, print_targets

_SHAPES = ((100, 200_000), (30, 11_000_000))
_MOST_GRAMS = 1.75
_CROWD, _MOST_SECONDS = 1000, 10
_RULES = ("craft", "omg", "fedmgda", "fedfv", "fedlf", "config", "median", "trimmed-mean")
_STEPS = SYSTEMS / "steps.py"


def show() -> None:
    print_targets([*_against_gram(), *_crowd()])


def _against_gram() -> Iterator[Target]:
    for rows, columns in _SHAPES:
        shape, gram = f"{rows} by {columns:,}", figures_from(sys.executable, _STEPS, "gram", rows, columns)
        for rule in _RULES[:2]:
            seconds, extra = figures_from(sys.executable, _STEPS, rule, rows, columns)
            found = f"{seconds / gram:.2f} ({seconds * 1e3:,.0f} and {gram * 1e3:,.0f} ms)"
            yield (
                f"`{rule}` over a float64 Gram product, {shape}",
                found,
                f"{_MOST_GRAMS}",
                seconds <= _MOST_GRAMS * gram,
            )
            yield f"`{rule}`, extra memory over the matrix's, {shape}", f"{extra:.2f}", "no copy", extra < 0.5


def _crowd() -> Iterator[Target]:
    columns = _SHAPES[0][1]
    for rule in _RULES:
        seconds, _ = figures_from(sys.executable, _STEPS, rule, _CROWD, columns)
        yield f"`{rule}`, {_CROWD:,} by {columns:,}", f"{seconds:.1f} s", f"{_MOST_SECONDS} s", seconds < _MOST_SECONDS

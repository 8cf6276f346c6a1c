"""A client whose data changes during a run."""

from typing import Any, NamedTuple


class Drifting(NamedTuple):
    """Rows `(x, y)`, of which `rate` a round are replaced, in a fixed random order, by the same rows of `later`.

    A late update is trained on the rows that the client held when it started. As test data, it is both sets pooled.
    """

    x: Any
    y: Any
    later: Any
    rate: float = 1.0

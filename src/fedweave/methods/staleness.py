"""How much less a late update counts."""

_LEAST = 1e-20  # weights that all round to zero could not be normalised


def polynomial(staleness: int, exponent: float) -> float:
    return max((1 + staleness) ** -exponent, _LEAST)


def halving(staleness: int, half_life: float) -> float:
    return max(2 ** (-staleness / half_life), _LEAST)

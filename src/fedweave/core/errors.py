"""The errors and warnings that users see."""

import difflib
from collections.abc import Iterable, Sequence

_NAMES_SHOWN = 10


class TrainingError(RuntimeError):
    """Training cannot go on, for the reason given."""


class ClientWarning(UserWarning):
    """Some clients were left out, and the run goes on without them."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `word`."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())


def unknown(what: str, word: str, choices: Iterable[str]) -> ValueError:
    """An error for a name that is not among `choices`."""
    known = sorted(choices)
    return ValueError(f"unknown {what} {word!r}; did you mean {nearest(word, known)!r}? Choices: {', '.join(known)}")


def name_clients(names: Sequence[object]) -> str:
    """'client 3' or 'clients 3, 4', cut short when there are many."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"client{'s' if len(names) > 1 else ''} {', '.join(map(str, names[:_NAMES_SHOWN]))}{more}"

"""The errors and warnings that users see."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_NAMES_SHOWN, _CHOICES_SHOWN = 10, 60
_LONGEST_WORD = 100


class TrainingError(RuntimeError):
    """Training cannot go on, for the reason given."""


class ClientWarning(UserWarning):
    """Some clients were left out, and the run goes on without them."""


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem}: {type(error).__name__}: {error}") from error


def likeness(word: str, other: str) -> float:
    """From 0 to 1. An abbreviation, such as `lr` for `learning_rate`, is nearly as good as the word."""
    word, other = word.lower()[:_LONGEST_WORD], other.lower()
    abbreviated = len(other) > 1 and other == "".join(part[:1] for part in word.split("_"))
    return 0.9 if abbreviated else difflib.SequenceMatcher(None, word, other).ratio()


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `word`."""
    return max(choices, key=lambda choice: likeness(word, choice))


def unknown(what: str, word: str, choices: Iterable[str]) -> ValueError:
    """An error for a name that is not among `choices`."""
    known = sorted(choices)
    choices = ", ".join(known[:_CHOICES_SHOWN]) + ", ..." * (len(known) > _CHOICES_SHOWN)
    return ValueError(f"unknown {what} {word!r}; did you mean {nearest(word, known)!r}? Choices: {choices}")


def position(what: str, wanted: object, names: Sequence[object], plural: str) -> int:
    """Where a name that a user typed stands among the data's, in any letter case that leaves no doubt."""
    word, known = str(wanted), list(map(str, names))
    alike = [at for at, name in enumerate(known) if name.lower() == word.strip().lower()]
    if word not in known and len(alike) != 1:
        raise ValueError(
            f"unknown {what} {word!r}; the {plural} are {', '.join(known[:20])}{', ...' * (len(known) > 20)}"
        )
    return known.index(word) if word in known else alike[0]


def name_clients(names: Sequence[object]) -> str:
    """'client 3' or 'clients 3, 4', cut short when there are many."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"client{'s' if len(names) > 1 else ''} {', '.join(map(str, names[:_NAMES_SHOWN]))}{more}"

"""The form of a site's rows, and the one form that several sites agree on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedweave.data.names import categories_of, key_of
from fedweave.data.preprocessing import Moments
from fedweave.data.samples import MOST_CLASSES, require_classes
from fedweave.data.settings import Task
from fedweave.data.tables.cells import Kind
from fedweave.data.tables.encoding import MOST_CATEGORIES
from fedweave.data.tables.reader import may_identify

Size = Annotated[int, Field(ge=0, le=10**7)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ColumnForm(_Frozen):
    name: str
    kind: Kind | None
    """`None` where it is empty."""
    categories: tuple[str, ...] = Field(default=(), max_length=MOST_CATEGORIES)
    sites: int = 1
    """How many have cells in it."""


class Form(_Frozen):
    task: Task
    classes: tuple[int | str, ...] = Field(default=(), max_length=MOST_CLASSES)
    targets: tuple[Size, ...] = Field(default=(), max_length=8)
    """The shape of a row's, unless they are classes or follow from a text."""
    inputs: Literal["table", "array", "tokens", "text", "given"]
    shape: tuple[Size, ...] = Field(default=(), max_length=8)
    """Of a row as it is stored, unless it is a table's."""
    values: Literal["bytes", "numbers", "integers"] = "numbers"
    columns: tuple[ColumnForm, ...] = ()
    characters: str = ""
    vocabulary: Size = 0


class Agreement(_Frozen):
    form: Form
    totals: tuple[Moments, ...]
    """Over the founders, in the order of `OwnRows.moments`."""
    rows: dict[int, int]
    """By founder, unless privacy hides them."""


_ALIKE = {
    "task": ("tasks", "set data.task"),
    "inputs": ("kinds of data", "give every site its rows in one format"),
    "targets": ("shapes of labels", "store them alike"),
    "shape": ("shapes of rows", "store them alike, or for images set data.image_size"),
    "values": ("types of values", "store them alike"),
}


def merged(forms: Mapping[str, Form], classes: Sequence[str] | None, match_case: bool) -> Form:
    """From each site's, by its name. Raises a `ValueError` that names two sites that do not fit together."""
    first = next(iter(forms.values()))
    for field, (what, advice) in _ALIKE.items():
        _common({site: getattr(form, field) for site, form in forms.items()}, what, advice)
    changes: dict[str, Any] = {
        "columns": _columns(forms),
        "characters": "".join(sorted({each for form in forms.values() for each in form.characters})),
        "vocabulary": max(form.vocabulary for form in forms.values()),
    }
    if first.task == "classification":
        changes["classes"] = _sorted(classes, match_case) if classes else _classes(forms, match_case)
        require_classes(changes["classes"])
    return first.model_copy(update=changes)


def require_fit(own: Form, agreed: Form) -> None:
    """For a site that had no say. It may have further columns, which are left out."""
    keys = {key_of(column.name) for column in agreed.columns}
    own = own.model_copy(update={"columns": [each for each in own.columns if key_of(each.name) in keys], "classes": ()})
    both = merged({"the federation": agreed, "this site": own}, None, True)
    if lacking := keys - {key_of(column.name) for column in both.columns}:
        raise ValueError(
            f"the federation has the column {min(lacking)!r}, which here only identifies rows, or is absent"
        )


def _common(values: Mapping[str, Any], what: str, advice: str, shown: Callable[[Any], str] = str) -> Any:
    (site, first), *others = values.items()
    for other, value in others:
        if value != first:
            raise ValueError(f"{site} and {other} have different {what}, {shown(first)} and {shown(value)}; {advice}")
    return first


def _columns(forms: Mapping[str, Form]) -> tuple[ColumnForm, ...]:
    by_key, columns = defaultdict[str, dict[str, ColumnForm]](dict), []
    for site, form in forms.items():
        for column in form.columns:
            by_key[key_of(column.name)][site] = column
    for _, own in sorted(by_key.items()):
        (site, first), kinds = next(iter(own.items())), {site: each.kind for site, each in own.items() if each.kind}
        if len(own) < len(forms) and may_identify(first.name):  # a small site cannot tell that it does
            continue
        if lacking := forms.keys() - own.keys():
            raise ValueError(
                f"{site} has the column {first.name!r}, and {min(lacking)} does not, or takes it for row numbers; "
                "add it there, or remove it everywhere"
            )
        advice = "correct its cells, or list it in data.categorical"
        kind = _common(kinds, f"kinds of cells in the column {first.name!r}", advice) if kinds else None
        by_rank = (name for rank in zip_longest(*(each.categories for each in own.values())) for name in rank if name)
        columns.append(
            ColumnForm(
                name=first.name, kind=kind, categories=(*dict.fromkeys(by_rank),)[:MOST_CATEGORIES], sites=len(kinds)
            )
        )
    return tuple(columns)


def _classes(forms: Mapping[str, Form], match_case: bool) -> tuple[int | str, ...]:
    listed = {site: form.classes for site, form in forms.items() if form.classes}
    if len(distinct := set(listed.values())) < 2:
        return next(iter(distinct), ())
    worded = {site: own for site, own in listed.items() if not all(isinstance(name, int) for name in own)}
    words = {str(name) for own in worded.values() for name in own}
    for site, own in listed.items() if worded else ():
        if strays := [name for name in own if str(name) not in words]:
            other, theirs = next(iter(worded.items()))
            raise ValueError(
                f"{other} and {site} have different labels, words and numbers, such as {theirs[0]!r} and {strays[0]}; "
                "spell the classes alike, and in an NPZ file store the words themselves"
            )
    return _sorted([str(name) for own in listed.values() for name in own], match_case)


def _sorted(names: Sequence[str], match_case: bool) -> tuple[int | str, ...]:
    return tuple(categories_of(names, "the classes", match_case).names)

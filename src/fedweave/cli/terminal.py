"""Printing, such that users' text is never read as markup or as terminal codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: object) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in str(text))


def tell(heading: str, text: object) -> None:
    results.print(Text.assemble((f"{heading:<9}", "bold"), printable(text)), soft_wrap=True)


def show_figures(heading: str, columns: Iterable[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row is a name, which goes under `heading`, and then its figures."""
    table = Table(heading, *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    results.print(table)


def complain(heading: str, text: object) -> None:
    style = "bold red" if heading == "Error" else "bold yellow"
    messages.print(Text.assemble((f"{heading}: ", style), printable(text)), soft_wrap=True)

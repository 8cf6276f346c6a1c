"""A population that is too large to hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LazyClients:
    """`count` clients, each built by `build(index)` when it is needed and dropped afterwards."""

    count: int
    build: Callable[[int], Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.count, int) and self.count > 0 and callable(self.build)):
            raise ValueError("LazyClients takes a positive whole number of clients, and a function of a client's index")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.build(range(self.count)[index])

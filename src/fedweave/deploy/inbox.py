"""Where a peer leaves a neighbouring head's messages, for this cluster's head to find."""

import shutil
from pathlib import Path

from fedweave.core.files import write_bytes
from fedweave.deploy.keys import folder_name

_KEPT = 3  # in lockstep a neighbour can be one exchange ahead, and a head that crashed is one behind


class Inbox:
    def __init__(self, server_state: Path, sender: str) -> None:
        self._folder = server_state / "inbox" / folder_name(sender)
        self._ended = self._folder / "ended"

    @property
    def sequences(self) -> list[int]:
        return sorted(int(file.name) for file in self._folder.glob("[0-9]*"))

    def may_yet_get(self, sequence: int) -> bool:
        return not self._ended.exists() and max(self.sequences, default=0) < sequence

    def read(self, sequence: int) -> bytes:
        return (self._folder / str(sequence)).read_bytes()

    def put(self, sequence: int, content: bytes) -> None:
        write_bytes(self._folder / str(sequence), content, private=True)
        for old in self.sequences[:-_KEPT]:
            (self._folder / str(old)).unlink(missing_ok=True)

    def open(self) -> None:
        self._ended.unlink(missing_ok=True)

    def end(self) -> None:
        """The sender's run is over."""
        write_bytes(self._ended, b"")

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

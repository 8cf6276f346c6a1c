"""The app that every party approves: the experiment, its code and files, and who takes part."""

import hashlib
import io
import ipaddress
import re
import shutil
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, model_validator

from fedweave.core.settings import Settings
from fedweave.data.samples import require_classes
from fedweave.deploy.keys import Card, folder_name
from fedweave.privacy.secure.terms import PublicKey

APP, ROSTER, EXPERIMENT, PROJECT = "app", "federation.json", "experiment.toml", "pyproject.toml"
MOST_NODES = 10_000

_USUAL_PORT = 8443
_BUNDLED = (EXPERIMENT, PROJECT, "unapproved.py")

Role = Literal["site", "holder", "peer"]


class Address(Settings):
    host: str
    port: int = Field(ge=1, le=65535)

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit("//" + text.strip().removeprefix("https://").rstrip("/"))
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            if parts.path or parts.username or not re.fullmatch(r"[\w.:-]+", host) or host in ("0.0.0.0", "::"):
                raise ValueError(text)
            return cls(host=host, port=_USUAL_PORT if port is None else port)
        except ValueError:
            raise ValueError(
                f"the address is where sites reach the server, such as fl.example.org:{_USUAL_PORT}, not {text!r}"
            ) from None

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Roster(Settings):
    format_version: Literal[1] = 1
    address: Address
    authority: str
    """The one certificate that the parties trust."""
    server: PublicKey
    sites: tuple[Card, ...] = Field(min_length=1, max_length=MOST_NODES)
    """In the order of their indices."""
    holders: tuple[Card, ...] = ()
    peers: tuple[Card, ...] = ()
    """The heads of neighbouring clusters."""
    cluster: str | None = None
    classes: tuple[str, ...] | None = None
    least_rows: int = Field(ge=1)

    @model_validator(mode="after")
    def _all_differ(self) -> Self:
        if self.classes is not None:
            require_classes(set(self.classes))
        names: dict[str, str] = {}
        for card in self.cards:
            for own, what in ((folder_name(card.name), "name"), (card.public, "keys"), (card.node, "keys")):
                if own in names:
                    raise ValueError(f"{names[own]} and {card.name} have the same {what}; each party needs its own")
                names[own] = card.name
        return self

    @property
    def parties(self) -> dict[Role, tuple[Card, ...]]:
        return {"site": self.sites, "holder": self.holders, "peer": self.peers}

    @property
    def cards(self) -> list[Card]:
        return [card for cards in self.parties.values() for card in cards]

    @property
    def names(self) -> list[str]:
        """Of the sites."""
        return [card.name for card in self.sites]

    def party_with(self, public: bytes) -> tuple[Role, Card]:
        for role, cards in self.parties.items():
            for card in cards:
                if card.public == public.hex():
                    return role, card
        raise ValueError("this app does not name your keys; ask for one that was prepared with your card")


class App:
    """Reading it runs none of its code."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / ROSTER).is_file():
            raise ValueError(f"{folder.parent} is no folder from `fedweave deploy prepare`: it has no {APP}/{ROSTER}")
        try:
            self.roster = Roster.model_validate_json((folder / ROSTER).read_bytes())
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ValueError(f"{folder / ROSTER} is damaged, or from another fedweave: {problem}") from None

    @cached_property
    def files(self) -> list[str]:
        """Without what Python and file managers leave behind. A party runs a copy of just these."""
        found = (file.relative_to(self.folder) for file in self.folder.rglob("*") if file.is_file())
        litter = {"__pycache__", ".DS_Store", "Thumbs.db"}
        return sorted(file.as_posix() for file in found if litter.isdisjoint(file.parts))

    @cached_property
    def digest(self) -> str:
        """Of the lines that `sha256sum` prints for the files."""
        lines = []
        for name in self.files:
            with (self.folder / name).open("rb") as file:
                lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    @cached_property
    def bundle(self) -> dict[str, bytes]:
        """What Flower carries. It drops large and unknown files, so the digest stands for the rest."""
        return {name: (self.folder / name).read_bytes() for name in _BUNDLED} | {"digest.md": self.digest.encode()}

    def is_bundled_in(self, archive: bytes) -> bool:
        try:
            with zipfile.ZipFile(io.BytesIO(archive)) as opened:
                sizes = {
                    each.filename: each.file_size for each in opened.infolist() if each.filename != ".info/CONTENT"
                }
                if sizes != {name: len(content) for name, content in self.bundle.items()}:
                    return False
                return all(opened.read(name) == content for name, content in self.bundle.items())
        except zipfile.BadZipFile:
            return False

    def copy_to(self, folder: Path) -> App:
        for name in self.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, folder / name)
        return App(folder)

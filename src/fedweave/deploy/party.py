"""What all parties that answer the server have in common, and the two that hold no rows."""

import warnings
from abc import ABC, abstractmethod
from pathlib import Path

from fedweave.core.cores import use_cores
from fedweave.core.files import Journal
from fedweave.deploy import protocol as says
from fedweave.deploy.app import App
from fedweave.deploy.inbox import Inbox
from fedweave.deploy.protocol import FAILED, Letter, Parts, read_letter
from fedweave.privacy.secure.holder import KeyHolder
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.wire import Keys, Refusal, unpack


class Party(ABC):
    is_finished = False
    misfit: ValueError | None = None
    """Why it cannot take part at all."""
    latest: Letter | None = None

    def answer(self, parts: Parts) -> Parts:
        """An error's text may quote rows, so it goes to this party's own log alone."""
        try:
            self.latest = letter = read_letter(parts)
            with use_cores():
                reply = self.respond(letter)
            self.is_finished = isinstance(letter, says.Finish)
        except Exception as error:
            warnings.warn(f"{type(error).__name__}: {error}", stacklevel=2)
            reply = says.Failed(reason=FAILED)
        return reply.parts()

    @abstractmethod
    def respond(self, letter: Letter) -> Letter: ...

    def close(self) -> None:  # noqa: B027
        pass


class Holder(Party):
    """It can take the terms from the server, since sites work them out for themselves and sign them."""

    def __init__(self, app: App, keys: Keys, state: Path) -> None:
        self._app, self._keys, self._journal = app, keys, Journal(state / "batches.jsonl")
        self._by_purpose: dict[str, tuple[bytes, KeyHolder]] = {}

    def respond(self, letter: Letter) -> Letter:
        if not isinstance(letter, says.Approve):
            return says.Done()
        try:
            holder = self._holder(letter.terms)
            for ticket in unpack(letter.tickets):
                holder.admit(bytes(ticket))
            act = holder.release if isinstance(letter, says.Unmask) else holder.approve
            return says.Masked(content=act(letter.content))
        except Refusal as refusal:
            warnings.warn(f"refused a batch: {refusal}", stacklevel=2)
            return says.Refused(reason=str(refusal))

    def _holder(self, agreed: bytes) -> KeyHolder:
        if (terms := Terms.model_validate_json(agreed)).run != self._app.digest:
            raise Refusal("the terms are of another app")
        if self._by_purpose.get(terms.purpose, (None,))[0] != agreed:
            self._by_purpose[terms.purpose] = agreed, (holder := KeyHolder(agreed, self._keys, self._journal))
            for site, card in enumerate(self._app.roster.sites):
                holder.register(site, bytes.fromhex(card.public))
        return self._by_purpose[terms.purpose][1]


class Peer(Party):
    """Takes in another cluster's messages for this cluster's head."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        inbox.open()

    def respond(self, letter: Letter) -> Letter:
        if isinstance(letter, says.Publish):
            self._inbox.put(letter.sequence, letter.content)
        elif isinstance(letter, says.Finish):
            self._inbox.end()
        return says.Done()

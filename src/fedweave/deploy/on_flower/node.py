"""A party's end: a SuperNode, whose messages this process answers for as long as the run lasts."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.common.serde import context_from_proto
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError
from flwr.supernode.runtime.run_clientapp import push_message

from fedweave.core.files import write_bytes
from fedweave.deploy import protocol as says
from fedweave.deploy.app import App
from fedweave.deploy.keys import NODE_KEY
from fedweave.deploy.on_flower.programs import Program, free_port
from fedweave.deploy.on_flower.runtime import Claimed, Runtime, as_records, fetch, parts_in
from fedweave.deploy.party import Party

_SUPERNODE = Path(__file__).with_name("supernode.py")
_POLL_SECONDS = 0.15  # a SuperNode looks for a reply twice a second
_REFUSED_SECONDS = 100  # the server takes a killed node for alive, and refuses its key, for up to 60


class SuperNode:
    """It is started again whenever it ends."""

    def __init__(self, app: App, keys: Path, state: Path, note: Callable[[str, str], None]) -> None:
        self._app, self._keys, self._state, self._note = app, keys, state, note
        write_bytes(state / "authority.crt", app.roster.authority.encode())
        self._start()

    def serve(self, party: Party) -> None:
        refused_since = None
        while True:
            with suppress(httpx.HTTPError, ObjectPullError, OSError):
                self._program.await_port(self._port)
                while not (party.is_finished or party.misfit):
                    with self._runtime.claimed(TaskType.CLIENT_APP) as claimed:
                        if claimed:
                            self._answer(claimed, party)
                    refused_since = None if claimed else refused_since
                    time.sleep(0 if claimed else _POLL_SECONDS)
            if party.misfit:
                raise party.misfit
            if party.is_finished:
                return
            self._program.await_end()  # so that its exit code is its own
            self.close()
            refused_since = self._note_end(refused_since)
            self._start()

    def close(self) -> None:
        self._program.close()
        self._runtime.close()

    def _start(self) -> None:
        self._port, self._started, state = free_port(), time.monotonic(), self._state
        self._runtime = Runtime(self._port, state)
        link = "--superlink", self._app.roster.address, "--root-certificates", state / "authority.crt"
        key = "--auth-supernode-private-key", self._keys / NODE_KEY
        self._program = Program(
            sys.executable, "-P", _SUPERNODE, *link, *key, *self._runtime.arguments, log=state / "supernode.log"
        )

    def _note_end(self, refused_since: float | None) -> float | None:
        """A node ends well when the server has been restarted, and badly when it cannot sign in."""
        if not self._program.exit_code:
            self._note("Again", "the server was restarted, or the connection broke")
            return None
        complaint, now = self._program.complaint(), time.monotonic()
        if refused_since is None or now - self._started > _REFUSED_SECONDS:
            self._note("Again", f"{complaint} After a crash, the server needs up to a minute to take this key back.")
            return now
        if now - refused_since > _REFUSED_SECONDS:
            raise OSError(
                f"{self._app.roster.address} refuses this node: {complaint} It serves another federation, or another "
                "process has joined with these keys"
            )
        time.sleep(2)
        return refused_since

    def _answer(self, claimed: Claimed, party: Party) -> None:
        message = _message_of(claimed)
        if self._app.is_bundled_in(claimed.task.fab.content):
            reply = party.answer(parts_in(message.content) if message.has_content() else {})
            self._note("Answered", says.about(party.latest))
        else:
            reply = says.Failed(reason=says.OTHER_APP).parts()
            self._note("Refused", "the server runs another app than the one that you approved")
        push_message(
            claimed.client, Message(as_records(reply), reply_to=message), context_from_proto(claimed.task.context)
        )


def _message_of(claimed: Claimed) -> Message:
    """A task can be claimed before its message has arrived."""
    while not (trees := claimed.client.PullMessages(PullAppMessagesRequest()).message_object_trees):
        time.sleep(0.01)
    return fetch(claimed, trees[0])

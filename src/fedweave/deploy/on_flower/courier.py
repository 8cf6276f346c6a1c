"""The server's post: a thread that moves letters through Flower's grid."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

from flwr.app import Message, MessageType
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError

from fedweave.deploy.mail import Unanswered
from fedweave.deploy.on_flower.runtime import Claimed, as_records, fetch, parts_in
from fedweave.deploy.protocol import Parts

_POLL_SECONDS, _CENSUS_SECONDS = 0.1, 0.5
_AHEAD = 2  # letters at a node; the second spares it a nap, and any more would pile up at a slow one
_WRAPPING = 1 << 20
_TIME_TO_LIVE = 365 * 86_400.0  # the mail keeps time itself


class _Letter(NamedTuple):
    name: str
    parts: Parts
    insists: bool
    largest: int
    future: Future[Parts]


class Courier:
    """A reply counts once, for the letter that it answers, and only while that is awaited."""

    def __init__(self, grid: Grid, run: Claimed, nodes: Mapping[str, int], check: Callable[[], None]) -> None:
        """`check` raises if a program has stopped."""
        self._grid, self._run, self._nodes, self._check = grid, run, nodes, check
        self._posted, self._queues = deque[_Letter](), defaultdict[str, deque[_Letter]](deque)
        self._out, self._online, self._census = dict[str, _Letter](), set[str](), 0.0
        self._wake, self._is_closed = threading.Event(), False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def online(self) -> set[str]:
        self._check()
        if self._error:
            raise OSError(f"the connection to Flower's SuperLink broke: {self._error}") from self._error
        return self._online

    def send(self, name: str, parts: Parts, insists: bool, largest: int) -> Future[Parts]:
        self._posted.append(letter := _Letter(name, parts, insists, largest, Future()))
        self._wake.set()
        return letter.future

    def close(self) -> None:
        self._is_closed = True
        self._thread.join(1)

    def _work(self) -> None:
        try:
            while not self._is_closed:
                self._wake.clear()
                if time.monotonic() - self._census > _CENSUS_SECONDS:
                    there, self._census = set(self._grid.get_node_ids()), time.monotonic()
                    self._online = {name for name, node in self._nodes.items() if node in there}
                self._push()
                self._pull()
                self._wake.wait(_POLL_SECONDS)
        except Exception as error:
            self._error = error

    def _push(self) -> None:
        while self._posted:
            self._queues[self._posted[0].name].append(self._posted.popleft())
        ahead, going = Counter(letter.name for letter in self._out.values()), list[_Letter]()
        for name, queue in self._queues.items():
            self._queues[name] = waiting = deque[_Letter]()
            for letter in (each for each in queue if not each.future.done()):
                if name not in self._online and not letter.insists:
                    self._lose(letter)
                elif name in self._online and ahead[name] < _AHEAD:
                    ahead[name] += 1
                    going.append(letter)
                else:
                    waiting.append(letter)
        messages = [
            Message(as_records(each.parts), self._nodes[each.name], MessageType.QUERY, ttl=_TIME_TO_LIVE)
            for each in going
        ]
        for letter, number in zip_longest(going, self._grid.push_messages(messages)):
            if number:
                self._out[number] = letter
            else:
                self._lose(letter)

    def _pull(self) -> None:
        """Flower's grid would wait for each reply's upload, so one site that is slow, or dies, would hold up all."""
        if not self._out:
            return
        pulled = self._run.client.PullMessages(PullAppMessagesRequest(message_ids=list(self._out)))
        for reply, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if letter := self._out.pop(reply.metadata.reply_to_message_id, None):
                threading.Thread(target=self._collect, args=(letter, tree), daemon=True).start()

    def _collect(self, letter: _Letter, tree: ObjectTree) -> None:
        size = 0

        def watch(content: bytes) -> None:
            nonlocal size
            if (size := size + len(content)) > letter.largest + _WRAPPING:
                raise OverflowError
            if not content and (self._is_closed or letter.future.done() or letter.name not in self._online):
                raise Unanswered

        try:
            if (reply := fetch(self._run, tree, watch)).has_error():
                raise Unanswered
            _settle(letter, parts_in(reply.content))
        except Unanswered, ObjectPullError:
            self._lose(letter)
        except OverflowError:
            _settle(letter, ValueError(f"its reply has over {letter.largest:,} bytes"))
        except Exception:  # whatever Flower's decoders make of a site's bytes
            _settle(letter, ValueError("its message is malformed"))

    def _lose(self, letter: _Letter) -> None:
        if letter.insists:
            self._posted.append(letter)
        else:
            _settle(letter, Unanswered("it has left"))


def _settle(letter: _Letter, outcome: Parts | Exception) -> None:
    with suppress(InvalidStateError):  # it is too late
        if isinstance(outcome, Exception):
            letter.future.set_exception(outcome)
        else:
            letter.future.set_result(outcome)

"""What both ends need of Flower's runtime interface: claiming tasks, and letters as records."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common.constant import SubStatus
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PullObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullTaskInputRequest,
    PullTaskInputResponse,
    PushTaskOutputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.auth import load_superexec_auth_secret
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as moving
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from fedweave.core.files import write_bytes
from fedweave.deploy.keys import LOOPBACK
from fedweave.deploy.protocol import Parts

_RECORD = "fedweave"
_CLAIMING = frozenset({"/flwr.proto.Runtime/AcquireTask"})


class Claimed(NamedTuple):
    client: RuntimeHttpClient
    token: str
    task: PullTaskInputResponse


class Runtime:
    """Of one SuperLink or SuperNode. A secret keeps this machine's other users from claiming its tasks."""

    def __init__(self, port: int, folder: Path, authority: bytes | None = None) -> None:
        self.address, self._authority = f"{LOOPBACK}:{port}", authority
        write_bytes(file := folder / "executor.key", secrets.token_hex(32).encode(), private=True)
        self.arguments = (
            "--isolation",
            "process",
            "--superexec-auth-secret-file",
            file,
            "--host",
            LOOPBACK,
            "--port",
            port,
        )
        signing = SuperExecAuthHttpInterceptor(
            master_secret=load_superexec_auth_secret(secret_file=str(file)) or b"", protected_methods=_CLAIMING
        )
        self._client = self._connect(signing)

    @contextmanager
    def claimed(self, kind: TaskType) -> Iterator[Claimed | None]:
        """The next task of this kind, if one waits. Nothing of the app that comes with it is installed or run."""
        if not (token := self._client.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token):
            yield None
            return
        with closing(self._connect(RuntimeTokenHttpInterceptor(token))) as client:
            task, heartbeat = client.PullTaskInput(PullTaskInputRequest()), HeartbeatSender(partial(_beat, client))
            TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            heartbeat.start()
            try:
                yield Claimed(client, token, task)
            finally:
                heartbeat.stop()
            client.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))

    def close(self) -> None:
        self._client.close()

    def _connect(self, interceptor: Any) -> RuntimeHttpClient:
        """A second try is for an idle connection that was just closed. Flower's own retries would never end."""
        again = RetryInvoker(lambda: exponential(0.1), httpx.TransportError, max_tries=2, max_time=None)
        trust = not self._authority, self._authority
        return RuntimeHttpClient.from_server_address(self.address, *trust, [interceptor], retry_invoker=again)


def _beat(client: RuntimeHttpClient) -> bool:
    """Flower's own interrupts the process when a task has expired. Here the task's next request fails instead."""
    with suppress(httpx.HTTPError):
        client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
    return True


def fetch(claimed: Claimed, tree: ObjectTree, watch: Callable[[bytes], None] = lambda _: None) -> Message:
    """A message, once it is all there. `watch` sees each piece, or `b""` for one still to come, and may raise."""
    client, of_node = claimed.client, (Node(node_id=claimed.task.context.node_id), claimed.task.run.run_id)

    def pull_watched(request: PullObjectRequest) -> PullObjectResponse:
        watch((response := client.PullObject(request)).object_content)
        return response

    pull = moving.make_pull_object_fn_protobuf(pull_watched, *of_node)
    confirm = moving.make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, *of_node)
    patience: dict[str, Any] = {
        "initial_backoff": 0.05,
        "backoff_cap": 1,
        "max_time": None,
        "max_tries_per_object": None,
    }
    message = pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message, **patience)
    message.metadata.__dict__["_message_id"] = tree.object_id  # as Flower's own executor does
    return message


def as_records(parts: Parts) -> RecordDict:
    """Arrays, since Flower moves those in pieces."""
    return RecordDict(
        {_RECORD: ArrayRecord({name: Array("uint8", (len(each),), "bytes", each) for name, each in parts.items()})}
    )


def parts_in(records: RecordDict) -> Parts:
    return {name: each.data for name, each in records.array_records.get(_RECORD, {}).items()}

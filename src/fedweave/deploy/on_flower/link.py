"""The server's end: a SuperLink that only this machine can reach, behind a proxy that passes only nodes' requests."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import jinja2
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.superlink.grid import HttpGrid

from fedweave.core.files import write_bytes
from fedweave.deploy.app import Address, App
from fedweave.deploy.keys import CERTIFICATE, CERTIFICATE_KEY, LOOPBACK
from fedweave.deploy.on_flower.courier import Courier
from fedweave.deploy.on_flower.programs import Program, find_program, free_port
from fedweave.deploy.on_flower.runtime import Runtime


@contextmanager
def linked(app: App, keys: Path, state: Path, port: int, has_proxy: bool = True) -> Iterator[Courier]:
    """The SuperLink keeps everything in memory, so no update reaches the disk, and nodes sign in anew at each start.

    Without a proxy, it listens at `port` itself, on loopback.
    """
    if has_proxy and not find_program("nginx"):
        raise ValueError(
            "the server needs nginx, which keeps Flower's control interface from other machines; install it"
        )
    own_port, authority, programs = free_port() if has_proxy else port, app.roster.authority.encode(), list[Program]()
    _require_free(app.roster.address, port)
    write_bytes(state / "authority.crt", authority)
    (keys / CERTIFICATE_KEY).chmod(0o600)
    with ExitStack() as stack:
        runtime = stack.enter_context(closing(Runtime(own_port, state, authority)))
        files = {
            "ca-certfile": state / "authority.crt",
            "certfile": keys / CERTIFICATE,
            "keyfile": keys / CERTIFICATE_KEY,
        }
        arguments = (
            "--enable-supernode-auth",
            *(f"--ssl-{name}={file}" for name, file in files.items()),
            *runtime.arguments,
        )
        programs.append(
            stack.enter_context(closing(Program("flower-superlink", *arguments, log=state / "superlink.log")))
        )
        programs[0].await_port(own_port)
        nodes = _start_run(app, runtime.address)
        if not (claimed := stack.enter_context(runtime.claimed(TaskType.SERVER_APP))):
            raise OSError(f"Flower did not start the run (see {state / 'superlink.log'})")
        grid = stack.enter_context(closing(HttpGrid(runtime.address, root_certificates=authority, token=claimed.token)))
        grid.set_run(run_from_proto(claimed.task.run))
        if has_proxy:  # only now, since a node that came before its key would be refused
            programs.append(stack.enter_context(closing(_proxy(app.roster.address, port, own_port, keys, state))))

        def check() -> None:
            for program in programs:
                program.check()

        yield stack.enter_context(closing(Courier(grid, claimed, nodes, check)))


def _require_free(address: Address, port: int) -> None:
    try:
        socket.create_server((LOOPBACK if address.is_loopback else "", port)).close()
    except OSError as error:
        raise OSError(f"cannot listen on port {port}: {error.strerror}") from error


def _start_run(app: App, address: str) -> dict[str, int]:
    """Returns each party's node."""
    with closing(ControlHttpClient.from_server_address(address, False, app.roster.authority.encode(), [])) as control:
        requests = {card.name: RegisterNodeRequest(public_key=card.node.encode()) for card in app.roster.cards}
        nodes = {name: control.RegisterNode(request).node_id for name, request in requests.items()}
        control.StartRun(StartRunRequest(fab=Fab(content=build_fab_from_files(app.bundle)[0])))
    return nodes


def _proxy(address: Address, port: int, link: int, keys: Path, state: Path) -> Program:
    everywhere = ["0.0.0.0", *["[::]"] * socket.has_dualstack_ipv6()]
    hosts = (
        dict.fromkeys([LOOPBACK, *[f"[{address.host}]"] * (":" in address.host)]) if address.is_loopback else everywhere
    )
    template = jinja2.Environment(loader=jinja2.PackageLoader("fedweave.deploy"), trim_blocks=True).get_template(
        "nginx.conf"
    )
    write_bytes(
        (folder := state.absolute() / "nginx") / "nginx.conf",
        template.render(hosts=hosts, port=port, link=link).encode(),
    )
    for name in (CERTIFICATE, CERTIFICATE_KEY):  # so that no path of the user's stands in the configuration
        write_bytes(folder / name, (keys / name).read_bytes(), private=True)
    return Program("nginx", "-p", folder, "-c", folder / "nginx.conf", log=state / "nginx.log")

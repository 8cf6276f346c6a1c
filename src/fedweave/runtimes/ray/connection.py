"""Joining a Ray cluster, or starting a private one that talks to nobody else."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import psutil

from fedweave.core.signals import deaf_children

_HOMES = ("HOME", "USERPROFILE")
_PATIENCE_SECONDS, _DYING_SECONDS = 10, 1
_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # a head would report even that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    "RAY_worker_niceness": "0",  # by default, actors give way to every other program
}


def require_ray(address: str) -> None:
    """Raises a `ValueError` if Ray is missing, or nothing listens at `address`, which Ray would try for minutes."""
    if not find_spec("ray"):
        raise ValueError("the setting ray needs its package: pip install '.[ray]' in fedweave's clone")
    if address in ("local", "auto") or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()
    except OSError as error:
        raise ValueError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error


@contextmanager
def connected(address: str, cores: int) -> Iterator[dict[str, str]]:
    """Gives the environment variables that actors must set. A Ray that the caller initialised is used, and left be."""
    import ray

    if ray.is_initialized():
        yield {}
        return
    with ExitStack() as stack:
        with _same_signal_handlers(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            stack.enter_context(_private(cores) if address == "local" else _joined(address))
        yield {name: os.environ[name] for name in _HOMES if name in os.environ and address == "local"}


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError as error:
        raise ValueError(
            f"the Ray cluster at {address!r} wants its token in ~/.ray/auth_token or RAY_AUTH_TOKEN"
        ) from error
    except ConnectionError as error:
        raise ValueError(f"no Ray cluster is found at {address!r}; start one, or set ray to 'local'") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(cores: int) -> Iterator[None]:
    """Its files, which may hold clients' data, go when it stops."""
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    forget_token = AuthenticationTokenLoader.instance().reset_cache  # or the next cluster would get the last one's
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)  # sockets need short paths
    with TemporaryDirectory(prefix="fw-", dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            forget_token()
            with secluded(Path(folder)), deaf_children():
                quiet: dict[str, Any] = {"include_dashboard": False, "logging_level": logging.WARNING}
                ray.init("local", num_cpus=cores, num_gpus=0, _temp_dir=folder, **quiet)
            yield
        finally:
            processes = _own_processes()
            ray.shutdown()
            forget_token()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, _DYING_SECONDS)


def _own_processes() -> list[psutil.Process]:
    """A private Ray's programs, which it kills without waiting, and their children, which that leaves behind."""
    from ray._private import worker

    by_kind: dict[str, list[Any]] = worker._global_node.all_processes if worker._global_node else {}
    found = list[psutil.Process]()
    for program in chain(*by_kind.values()):
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(program.process.pid)
            found += [own, *own.children(recursive=True)]
    return found


@contextmanager
def secluded(folder: Path) -> Iterator[None]:
    """A Ray that starts meanwhile listens on loopback alone, and contacts nobody.

    It probes clouds' metadata addresses unless its home holds a cluster's settings, so `folder` becomes its home.
    """
    from ray._private import ray_constants

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / ".ray").mkdir(0o700)
    (token := folder / ".ray" / "auth_token").touch(0o600)
    token.write_text(secrets.token_hex(32))  # Ray would announce one that it made
    variables = _SWITCHES | dict.fromkeys(_HOMES, str(folder)) | {"PYTHONUSERBASE": site.getuserbase()}
    with patch.dict(os.environ, variables), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def _same_signal_handlers() -> Iterator[None]:
    """Ray sets one of its own, which would end a run without saving it."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)

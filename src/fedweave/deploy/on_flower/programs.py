"""Starting programs that end when this process does, and never ending any other."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

from fedweave.deploy.keys import LOOPBACK

_TETHER = Path(__file__).with_name("tether.py")
_STARTING_SECONDS, _ENDING_SECONDS = 120, 10
_LOG_END = 1 << 13


def find_program(name: str) -> str | None:
    places = sysconfig.get_path("scripts"), os.environ.get("PATH", ""), "/usr/sbin"
    return shutil.which(name, path=os.pathsep.join(places))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


class Program:
    """It is in a session of its own, so that Ctrl-C reaches this process alone, which saves before it stops it."""

    def __init__(self, name: str, *arguments: object, log: Path) -> None:
        if not (found := find_program(name)):
            raise ValueError(f"the program {name} is not installed")
        self._name, self._log = log.stem, log
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-I", "-S", str(_TETHER), found, *map(str, arguments)]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"FLWR_HOME": str(log.parent / "flower")},
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def check(self) -> None:
        if self.exit_code is not None:
            raise OSError(f"{self._name} has stopped: {self.complaint()} (see {self._log})")

    def await_port(self, port: int) -> None:
        deadline = time.monotonic() + _STARTING_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with socket.socket() as probe:
                if not probe.connect_ex((LOOPBACK, port)):
                    return
            time.sleep(0.05)
        raise OSError(f"{self._name} did not start within {_STARTING_SECONDS} s (see {self._log})")

    def await_end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ENDING_SECONDS)

    def complaint(self) -> str:
        """From the end of its log, without Flower's colours and general advice."""
        end = re.sub(r"\x1b\[[\d;]*m", "", self._log.read_bytes()[-_LOG_END:].decode(errors="replace"))
        of_flower = re.findall(r"Exit Code: \d+\n(.*\n.*)", end)
        return " ".join((of_flower or end.strip().splitlines() or ["it says nothing"])[-1].split())

    def stop(self) -> None:
        """Without waiting."""
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self.stop()
        self._process.wait()

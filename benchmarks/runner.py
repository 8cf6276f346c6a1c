"""Running one system's script on many workloads, each in a process of its own, without ending at a failure."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from measuring import SYSTEMS


class Failed(Exception):
    """Holds what the run printed."""


class Runner:
    def __init__(self, python: Path | str, script: str) -> None:
        self._python, self._script = python, script
        self._server: subprocess.Popen[str] | None = None

    def __call__(self, *arguments: object) -> dict[str, Any]:
        """The last line of JSON that the script prints for a workload, rounds, cores and a mode."""
        status, lines = (self._forked if hasattr(os, "fork") else self._started)(list(map(str, arguments)))
        figures = [line for line in lines if line.startswith('{"')]
        if status or not figures:
            raise Failed("\n".join([*lines, f"exit status {status}"]).strip())
        return json.loads(figures[-1])

    def close(self) -> None:
        if self._server:
            with contextlib.suppress(BrokenPipeError):
                self._server.communicate()
            self._server = None

    def _started(self, arguments: list[str]) -> tuple[int, list[str]]:
        process = self._open(f"{self._script}.py", *arguments)
        lines = process.communicate()[0].splitlines()
        return process.returncode, lines

    def _forked(self, arguments: list[str]) -> tuple[int, list[str]]:
        self._server = server = self._server or self._open("forking.py", self._script)
        with contextlib.suppress(BrokenPipeError):
            print(*arguments, file=server.stdin, flush=True)
        lines = []
        for line in server.stdout:
            if line.startswith("exit "):
                return int(line.split()[1]), lines
            lines.append(line.rstrip())
        self.close()  # the script could not be imported
        return server.returncode, lines

    def _open(self, file: str, *arguments: str) -> subprocess.Popen[str]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([self._python, SYSTEMS / file, *arguments], text=True, errors="replace", **pipes)

"""Sets fedweave up in .venv, with the CPU build of PyTorch where it can be had, and then uses it.

python bootstrap.py run [OPTIONS]    fedweave run, or any other fedweave command
python bootstrap.py test [OPTIONS]   the tests
python bootstrap.py                  only the set-up
"""

from __future__ import annotations

import ast
import hashlib
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "2.16.0"
# uv does not read pip's settings. These it has too, and these make no difference to what is installed.
UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "cert": "SSL_CERT_FILE",
}
HARMLESS = {"cache-dir", "default-timeout", "disable-pip-version-check", "no-cache-dir", "retries", "timeout"}
# Most modules are never imported, so each is compiled on first use, unless Python has been told not to keep that.
COMPILING = "--compile" if sys.dont_write_bytecode else "--no-compile"


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def environment_with_torch(environment: Path) -> Path:
    """Returns its Python. A torch that is already there stays."""
    python = python_in(environment)
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
    if _succeeds(python, "-m", "pip", "show", "torch"):
        return python
    print("Installing PyTorch...", flush=True)
    # On Linux, PyPI's build brings gigabytes of CUDA. uv knows where the CPU build is, which a mirror may not reach.
    if not _uv_install(python, "--torch-backend", "cpu", f"torch=={TORCH}", silent=True):
        install(python, f"torch=={TORCH}")
    return python


def set_up(extras: str) -> Path:
    environment = ROOT / ".venv"
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()[:16]
    done = environment / f"installed-{project}{extras}"
    if not done.exists():
        python = environment_with_torch(environment)
        print("Installing fedweave...", flush=True)
        torch = _output(python, "-c", "from importlib.metadata import version; print(version('torch'))").strip()
        install(python, f"torch=={torch}", "--editable", f"{ROOT}{extras}")
        done.touch()
    return python_in(environment)


def uv_variables(pip_config: str) -> dict[str, str] | None:
    """From what `pip config list` prints. `None` if pip has a setting that uv would not follow."""
    settings = [line.partition("=")[::2] for line in pip_config.splitlines()]
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # as pip chooses among several indexes
    for section in ("global.", "install.", ":env:."):
        for name, value in ((key.removeprefix(section), value) for key, value in settings if key.startswith(section)):
            if name in UV_VARIABLES:
                text = ast.literal_eval(value)
                variables[UV_VARIABLES[name]] = ("," if name == "find-links" else " ").join(text.split())
            elif name not in HARMLESS:
                return None
    return variables


def install(python: Path, *arguments: str) -> None:
    if not _uv_install(python, *arguments):
        _require(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", COMPILING, *arguments)


def _uv_install(python: Path, *arguments: str, silent: bool = False) -> bool:
    """Many times as fast as pip, from the same indexes. Returns whether it worked."""
    variables = uv_variables(_output(python, "-m", "pip", "config", "list"))
    if variables is None or not _succeeds(python, "-m", "pip", "install", "uv"):
        return False
    command = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python, COMPILING, *arguments]
    return not subprocess.run(command, env=os.environ | variables, capture_output=silent).returncode


def _output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _succeeds(*command: str | Path) -> bool:
    return not subprocess.run(command, capture_output=True).returncode


def _require(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"The set-up failed at: {' '.join(map(str, command))}")


def main(arguments: list[str]) -> int:
    if not arguments:
        set_up("[dev]")
        return 0
    if arguments[0] == "test":
        side_by_side = "--numprocesses=logical", "--maxprocesses=5", "--dist=worksteal"
        process = subprocess.Popen([set_up("[dev]"), "-m", "pytest", *side_by_side, *arguments[1:]], cwd=ROOT)
    else:
        process = subprocess.Popen([set_up(""), "-m", "fedweave", *arguments])
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the command gets it too, and needs time to save its results
            continue


if __name__ == "__main__":
    if sys.version_info < (3, 14):
        sys.exit(f"fedweave needs Python 3.14 or later, and this is {platform.python_version()}")
    sys.exit(main(sys.argv[1:]))

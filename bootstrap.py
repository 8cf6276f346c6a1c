"""Sets fedweave up in .venv, with the CPU build of PyTorch, and then uses it.

python bootstrap.py run [OPTIONS]    fedweave run, or any other fedweave command
python bootstrap.py test [OPTIONS]   the tests
python bootstrap.py                  only the set-up
"""

import hashlib
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "2.13.0"


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def environment_with_torch(environment: Path) -> Path:
    """Returns its Python. A torch that is already there stays."""
    python = python_in(environment)
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
    if _succeeds(python, "-m", "pip", "show", "torch"):
        return python
    print("Installing PyTorch for the CPU...", flush=True)
    if platform.system() != "Linux":  # where the default build has no CUDA
        _pip_install(python, f"torch=={TORCH}")
    elif not _succeeds(python, "-m", "pip", "install", f"torch=={TORCH}+cpu"):
        # pip's own indexes lack the CPU build, but uv knows where PyTorch publishes it.
        _pip_install(python, "uv")
        _require(python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend", "cpu", f"torch=={TORCH}")
    return python


def set_up(extras: str) -> Path:
    environment = ROOT / ".venv"
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()[:16]
    done = environment / f"installed-{project}{extras}"
    if not done.exists():
        python = environment_with_torch(environment)
        print("Installing fedweave...", flush=True)
        _pip_install(python, "--editable", f"{ROOT}{extras}")
        done.touch()
    return python_in(environment)


def _pip_install(python: Path, *arguments: str) -> None:
    _require(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)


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
        side_by_side = "--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal"
        process = subprocess.Popen([set_up("[dev]"), "-m", "pytest", *side_by_side, *arguments[1:]], cwd=ROOT)
    else:
        process = subprocess.Popen([set_up(""), "-m", "fedweave", *arguments])
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the command gets it too, and needs time to save its results
            continue


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"fedweave needs Python 3.11 or later, and this is {platform.python_version()}")
    sys.exit(main(sys.argv[1:]))

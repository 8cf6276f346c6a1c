"""The rival simulators, which live in environments of their own."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import output_of

ROOT = Path(__file__).resolve().parent.parent
FREE = "free-threaded"
"""BlazeFL's threads, on the Python that it recommends."""
MODES = {"pfl": ("processes", "single"), "blazefl": ("threads", FREE, "processes", "single")}
SLOW_MODES = {("blazefl", "processes")}  # it starts a new pool for every round, and is slower than its threads
CANNOT_RUN = {("lora", FREE)}  # safetensors, which peft needs, has no build for it

_BOOTSTRAP = runpy.run_path(str(ROOT / "bootstrap.py"))
_USUAL, _FREE = ROOT / ".rivals" / "usual", ROOT / ".rivals" / FREE
_FOR_ALL = "blazefl==3.0.0", "numpy", "tqdm", "psutil"
_FOR_LORA = "peft", "transformers"
_FOR_PFL = "dp-accounting<0.7", "multiprocess", "prv-accountant"
_FOR_FLSIM = "hydra-core<1.4", "pandas", "scikit-learn", "tensorboard", "opt_einsum"


def interpreter(rival: str, mode: str = "") -> Path | None:
    """The Python that has the rival, for that mode."""
    python = _BOOTSTRAP["python_in"](_FREE if mode == FREE else _USUAL)
    works = python.exists() and not subprocess.run([python, "-c", f"import {rival}"], capture_output=True).returncode
    return python if works else None


def install() -> None:
    python = _environment(_USUAL, sys.executable, *_FOR_LORA, *_FOR_PFL, *_FOR_FLSIM)
    # Their own requirements name older versions of Python and of libraries, but they run.
    pinned = "pfl==0.6.0", "flsim==0.1.0", "opacus"
    output_of(python, "-m", "pip", "install", "--no-deps", "--ignore-requires-python", *pinned)
    if free := shutil.which("python{}.{}t".format(*sys.version_info)):
        _environment(_FREE, free)


def _environment(folder: Path, base: str, *packages: str) -> Path:
    output_of(base, "-m", "venv", folder)
    python = _BOOTSTRAP["environment_with_torch"](folder)
    _BOOTSTRAP["install"](python, *_FOR_ALL, *packages)
    return python

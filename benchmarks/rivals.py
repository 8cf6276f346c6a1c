"""The rival simulators, which live in an environment of their own."""

import runpy
import subprocess
import sys
from pathlib import Path

from measuring import output_of

ROOT = Path(__file__).resolve().parent.parent
MODES = {"pfl": ("processes", "single"), "blazefl": ("threads", "processes", "single")}
SLOW_MODES = {("blazefl", "processes")}  # it starts a new pool for every round, and is slower than its threads

_BOOTSTRAP = runpy.run_path(str(ROOT / "bootstrap.py"))
_ENVIRONMENT = ROOT / ".rivals"


def interpreter(rival: str) -> Path | None:
    """A Python that has the rival: the rivals' own, or else this one."""
    for python in (_BOOTSTRAP["python_in"](_ENVIRONMENT), Path(sys.executable)):
        if python.exists() and not subprocess.run([python, "-c", f"import {rival}"], capture_output=True).returncode:
            return python
    return None


def install() -> None:
    python = _BOOTSTRAP["environment_with_torch"](_ENVIRONMENT)
    output_of(python, "-m", "pip", "install", "pfl==0.6.0", "numpy", "tqdm", "psutil", "peft", "transformers")
    output_of(python, "-m", "pip", "install", "--no-deps", "--ignore-requires-python", "blazefl==3.0.0")
    output_of(python, "-m", "pip", "install", "hydra-core<1.4", "pandas", "scikit-learn", "tensorboard", "opt_einsum")
    output_of(python, "-m", "pip", "install", "--no-deps", "flsim==0.1.0", "opacus")
    if sys.version_info < (3, 14):  # BlazeFL's annotations need two edits, which change no behaviour
        [package] = _ENVIRONMENT.glob("**/site-packages/blazefl")
        for name in ("core/utils.py", "reproducibility/snapshot.py"):
            source, future = (package / name).read_text(), "from __future__ import annotations\n"
            (package / name).write_text(future + source.removeprefix(future).replace("[T](", "("))

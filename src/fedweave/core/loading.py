"""Users' own code, named as `file.py:Name` or `package.module:Name`."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from fedweave.core.errors import unknown
from fedweave.core.randomness import derive


def is_reference(text: object) -> bool:
    return isinstance(text, str) and (":" in text or text.endswith(".py"))


def anchored(reference: str, folder: Path) -> str:
    """A reference, whose file counts from `folder`, in a form that holds anywhere."""
    source, _, name = (piece.strip() for piece in reference.rpartition(":"))
    if not (source and name.isidentifier()):
        raise ValueError(f"{reference!r} must name a file and a class or function in it, as in my_file.py:Name")
    return f"{(folder / Path(source).expanduser()).resolve() if source.endswith('.py') else source}:{name}"


def load(reference: str) -> Any:
    """What an anchored reference names. This runs its file."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise ValueError(f"there is no file {source}")
    try:
        module = _run(Path(source), Path(source).read_bytes()) if source.endswith(".py") else import_module(source)
    except Exception as error:
        lines = [f", line {frame.lineno}" for frame in extract_tb(error.__traceback__) if frame.filename == source]
        raise ValueError(f"{source}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise unknown(f"name in {source}:", name, own) if own else ValueError(f"{source} defines no {name}")
    return getattr(module, name)


@cache
def _run(file: Path, code: bytes) -> ModuleType:
    """Once for each content, so that every mention of a class means the same one."""
    spec = spec_from_file_location(f"_own_{derive(0, str(file)):x}", file)
    assert spec
    sys.modules[spec.name] = module = module_from_spec(spec)
    if str(file.parent) not in sys.path:  # as a script can, it may import its neighbours
        sys.path.append(str(file.parent))
    exec(compile(code, file, "exec"), vars(module))
    return module

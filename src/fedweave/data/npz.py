"""NumPy's NPZ files."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from fedweave.core.errors import unknown
from fedweave.core.memory import require_memory
from fedweave.data.names import PARTS
from fedweave.data.samples import Categories, Samples, decoded, make_samples, targets_of
from fedweave.data.settings import DataSettings

_FEATURES = ("x", "images", "image", "features", "data", "inputs", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_CLASS_NAMES = ("classes", "class_names", "target_names")
_PART = re.compile("^({0})_|_({0})$".format("|".join(PARTS)))


def read_npz(path: Path, data: DataSettings) -> Samples:
    with _opened(path) as arrays:
        features, label = arrays.features(data), data.label or arrays.usual(_LABELS, "label")
        if label.lower() == features.lower():
            raise ValueError(f"{label!r} cannot be both the features and the label")
        names = arrays.names(label, _CLASS_NAMES if label.lower() in _LABELS else ())
        targets = targets_of(arrays.read(label), f"the label {label!r}", data.task, names)
        groups = data.groups(arrays.has)
        owners, domains = (
            Categories.of(arrays.read(name), f"the {role} {name!r}", arrays.names(name, ())) if name else None
            for role, name in zip(("client", "domain"), groups, strict=True)
        )
        x = arrays.read(features)
        for other in filter(None, (label, *groups)):
            if arrays.rows[other] != arrays.rows[features]:
                raise ValueError(f"{arrays.describe(features)} and {arrays.describe(other)} do not pair up")
        return make_samples(x, targets, owners, domains)


def read_features(path: Path, data: DataSettings) -> tuple[np.ndarray, list[object] | None]:
    """Of a file that need have no labels, with each row's client if it says."""
    with _opened(path) as arrays:
        x = arrays.read(arrays.features(data))
        if not (data.client and arrays.has(data.client)):
            return x, None
        owners = Categories.of(arrays.read(data.client), "the client", arrays.names(data.client, ()))
        return x, [owners.names[code] for code in owners.codes.tolist()]


@contextmanager
def _opened(path: Path) -> Iterator[_Arrays]:
    if not zipfile.is_zipfile(path):
        raise ValueError("this is not a whole NPZ file; write one with numpy.savez(path, x=x, y=y)")
    with np.load(path, allow_pickle=False) as file:
        yield _Arrays(file)


class _Arrays:
    """Finds arrays in any letter case, and joins those that are stored in parts, such as `x_train` and `x_test`."""

    def __init__(self, file: NpzFile) -> None:
        self._file = file
        self.rows: dict[str, dict[str, int]] = {}
        """For each array that has been read, the length of each of its parts."""
        self._by_name: dict[str, dict[str, list[str]]] = {}
        for key in file.files:
            part = _PART.search(key.lower())
            parts = self._by_name.setdefault(_PART.sub("", key.lower(), count=1), {})
            parts.setdefault(part[0].strip("_") if part else "", []).append(key)

    def has(self, name: str) -> bool:
        return name.lower() in self._by_name

    def features(self, data: DataSettings) -> str:
        if data.features and len(data.features) > 1:
            raise ValueError("an NPZ file's features are one array, but data.features names several")
        return data.features[0] if data.features else self.usual(_FEATURES, "features")

    def usual(self, names: tuple[str, ...], setting: str) -> str:
        found = [name for name in names if name in self._by_name]
        if len(found) != 1 or (found[0].startswith("arr_") and "arr_2" in self._by_name):
            keys = ", ".join(self._file.files) or "nothing"
            raise ValueError(f"cannot tell which array is the {setting} among {keys}; name it with data.{setting}")
        return found[0]

    def parts(self, name: str) -> dict[str, str]:
        parts = self._by_name.get(name.lower(), {})
        if name in self._file.files and len(parts) < 2:
            return {"": name}
        if not parts:
            raise unknown("array", name, self._file.files)
        whole = "" in parts and "train" in parts  # beside `x_train`, `x` is all the rows; beside `x_test`, it is not
        chosen = {part: parts[part] for part in ("", *(() if whole else PARTS)) if part in parts}
        if twins := next((keys for keys in chosen.values() if len(keys) > 1), None):
            raise ValueError(f"{name!r} could mean any of {', '.join(twins)}")
        return {part: key for part, [key] in chosen.items()}

    def describe(self, name: str) -> str:
        return " + ".join(f"{key} ({self.rows[name][part]:,} rows)" for part, key in self.parts(name).items())

    def read(self, name: str) -> np.ndarray:
        stored = self.parts(name)
        keys = list(stored.values())
        assert self._file.zip
        members = (member for member in self._file.zip.infolist() if member.filename.removesuffix(".npy") in keys)
        require_memory(sum(member.file_size for member in members))
        try:
            parts = {part: np.asarray(self._file[key]) for part, key in stored.items()}
            self.rows[name] = {part: len(np.atleast_1d(values)) for part, values in parts.items()}
            first, *others = parts.values()
            if len({values.dtype == np.uint8 for values in parts.values() if values.ndim > 2}) > 1:
                raise ValueError("some of its images are bytes and some are not, so their scales may differ")
            return np.concatenate([first, *others]) if others else first
        except (ValueError, MemoryError) as error:
            pickled = "holds Python objects, which are never loaded; save it as numbers, or as text with astype(str)"
            problem = pickled if "allow_pickle" in str(error) else f"cannot be read: {error}"
            raise ValueError(f"array {' + '.join(keys)} {problem}") from error

    def names(self, name: str, name_lists: tuple[str, ...]) -> list[str] | None:
        """Numbers get their names from an array with the plural name, such as `domains` for `domain`."""
        for key in (f"{name.lower()}s", *name_lists):
            if key in self._by_name and (names := self.read(key)).ndim == 1 and names.dtype.kind in "SU":
                return decoded(names).tolist()
        return None

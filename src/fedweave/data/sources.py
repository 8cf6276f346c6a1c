"""Choosing the reader for a path."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob, has_magic
from pathlib import Path

from fedweave.core.errors import blaming
from fedweave.core.loading import anchored, load
from fedweave.core.randomness import borrowed_globals
from fedweave.data import hub
from fedweave.data.idx import is_idx, read_idx
from fedweave.data.images import IMAGES, read_image_folders
from fedweave.data.leaf import read_leaf
from fedweave.data.npz import read_npz
from fedweave.data.own import read_own
from fedweave.data.samples import Categories, Samples, Targets, make_samples
from fedweave.data.settings import DIGITS, DataSettings
from fedweave.data.svhn import is_svhn, read_svhn
from fedweave.data.tables.reader import read_tables
from fedweave.data.tables.sheets import DELIMITED, PARQUET, WORKBOOKS
from fedweave.data.texts import read_speeches

TEXT, NPZ, JSON = (".txt",), (".npz",), (".json",)
TABLES = (*DELIMITED, *WORKBOOKS, *PARQUET)

_FORMATS = "CSV, TSV, Excel, Parquet, NPZ, LEAF's JSON, text, IDX and SVHN files, or folders of these or of images"
_MOST_FILES = 20_000_000
# Hidden files, Excel's locks, and what comes with a download.
_NOT_DATA = re.compile(r"(\.|~\$).*|__MACOSX|(readme|licen[cs]e)\.\w+", re.IGNORECASE)


def is_factory(path: str) -> bool:
    return ".py:" in path or path.endswith(".py")


def names_no_file(path: str) -> bool:
    """Whether it means the same in every folder."""
    return path.lower() == DIGITS or path.startswith(hub.PREFIX) or bool(hub.short_name(path))


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: a file is damaged or cut short ({error})") from error


def read_samples(data: DataSettings) -> Samples:
    with naming(data.path):
        return _read(data, Path(data.path).expanduser())


def _read(data: DataSettings, path: Path) -> Samples:
    if data.path.lower() == DIGITS or is_svhn(path) or is_idx(path):
        data.refuse("this data has images and labels but no named arrays", "features", "label", "client", "domain")
        if data.task not in (None, "classification"):
            raise ValueError(f"its labels are classes, so the task cannot be {data.task}")
        return _digits() if data.path.lower() == DIGITS else read_svhn(path) if is_svhn(path) else read_idx(path)
    if names_no_file(data.path) or hub.is_saved(path):
        return hub.read_hub(data)
    if is_factory(data.path):
        return read_own(made_by(data.path), data)
    kind, files = files_at(path)
    if kind == IMAGES:
        return read_image_folders(Path(os.path.commonpath([path, *files])), files, data)
    if kind == NPZ:
        return read_npz(only_one(files), data)
    if kind == JSON:
        return read_leaf(files, data)
    return read_speeches(files, data) if kind == TEXT and not (data.label or data.text) else read_tables(files, data)


def only_one(files: list[Path]) -> Path:
    if len(files) > 1:
        raise ValueError(f"this holds {len(files):,} NPZ files; name one, with an array that says whose each row is")
    return files[0]


def made_by(reference: str) -> object:
    factory = load(anchored(reference, Path()))
    with borrowed_globals(), blaming("the function fails"):
        return factory() if callable(factory) else factory


def files_at(path: Path) -> tuple[tuple[str, ...], list[Path]]:
    """The files of the most common kind that a path or pattern leads to, and that kind's endings."""
    is_pattern = not path.exists() and has_magic(str(path))
    found = [Path(each) for each in glob(str(path), recursive=True)] if is_pattern else [path] * path.exists()  # noqa: PTH207
    if not found:
        raise ValueError("there is no such file or folder")
    files = [file for each in found for file in (_within(each) if each.is_dir() else [each])]
    kinds = {
        kind: [file for file in files if file.suffix.lower() in kind] for kind in (IMAGES, TABLES, JSON, TEXT, NPZ)
    }
    kind = max(kinds, key=lambda each: len(kinds[each]))
    if not kinds[kind]:
        raise ValueError(f"only {_FORMATS} can be read")
    return kind, sorted(kinds[kind], key=lambda file: (str(file).lower(), str(file)))


def _within(folder: Path) -> list[Path]:
    files, seen = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or "experiment.toml" in names:  # a loop of links, or a run
            folders.clear()
            continue
        seen.add(real)
        if "all_data" in folders or {"raw", "train"} <= {*folders}:  # LEAF keeps its sources beside its JSON
            folders[:] = {*folders} & {"all_data", "train", "test"}
        folders[:] = sorted(name for name in folders if not _NOT_DATA.fullmatch(name))
        files += [Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name)]
        if len(files) > _MOST_FILES:
            raise ValueError(f"this folder has over {_MOST_FILES:,} files")
    return files


def _digits() -> Samples:
    """Alpaydin and Kaynak's 1,797 handwritten digits from the UCI repository, which scikit-learn ships."""
    from sklearn.datasets import load_digits  # takes most of a second to import

    digits = load_digits()
    return make_samples(digits.images, Targets(Categories.of(digits.target, "the label")))

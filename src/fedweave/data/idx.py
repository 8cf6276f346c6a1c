"""IDX files, the format of MNIST, Fashion-MNIST and EMNIST."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from fedweave.core.memory import require_memory
from fedweave.data.samples import Categories, Samples, Targets, make_samples

_NAME = re.compile(r"(?P<stem>[^.].*?)[-_.](?P<role>images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
_PART = re.compile(r"train|test|t10k|validation|valid|val")
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    files = [*path.glob("*"), *path.glob("raw/*")] if path.is_dir() else [path] * path.exists()
    return any(_NAME.fullmatch(file.name) for file in files)


def read_idx(path: Path) -> Samples:
    """All the pairs of image and label files in a folder, or the pair that one file belongs to."""
    if is_idx(path / "raw"):  # where torchvision puts its downloads
        path = path / "raw"
    pairs = _pairs(path if path.is_dir() else path.parent)
    if not path.is_dir():
        pairs = {stem: pair for stem, pair in pairs.items() if stem == _stem_and_role(path)[0]}
    if not pairs:
        raise ValueError("this folder has no IDX files, which have names like train-images-idx3-ubyte.gz")
    if len({_PART.sub("", stem) for stem in pairs}) > 1:
        raise ValueError(f"this folder holds several data sets ({', '.join(pairs)}); name one file instead")
    images, labels = [], []
    for stem, pair in sorted(pairs.items(), key=lambda item: "train" not in item[0]):
        if missing := {"images", "labels"} - pair.keys():
            raise ValueError(f"there is no {stem}-{missing.pop()} file beside {next(iter(pair.values())).name}")
        images.append(_read_array(pair["images"]))
        labels.append(_read_array(pair["labels"]))
        if images[-1].shape[:1] != labels[-1].shape[:1] or images[-1].shape[1:] != images[0].shape[1:]:
            raise ValueError(
                f"{pair['images'].name} has shape {images[-1].shape}, but should have "
                f"{labels[-1].shape[:1] + images[0].shape[1:]} to match the other files"
            )
    return make_samples(np.concatenate(images), Targets(Categories.of(np.concatenate(labels), "the label")))


def _stem_and_role(file: Path) -> tuple[str, str]:
    name = _NAME.fullmatch(file.name.lower())
    assert name
    return name["stem"], name["role"]


def _pairs(folder: Path) -> dict[str, dict[str, Path]]:
    """A file that is there both packed and unpacked counts once, or test rows would also be trained on."""
    pairs: dict[str, dict[str, Path]] = {}
    for file in sorted(folder.iterdir()):
        if file.is_file() and _NAME.fullmatch(file.name):
            stem, role = _stem_and_role(file)
            pairs.setdefault(stem, {}).setdefault(role, file)
    return pairs


def _read_array(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
            advice = "; it is packed, so its name must end in .gz" if magic.startswith(b"\x1f\x8b") else ""
            raise ValueError(f"{path.name} does not start with an IDX header{advice}")
        shape, dtype = [int.from_bytes(file.read(4)) for _ in range(magic[3])], np.dtype(_TYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        require_memory(size)
        content = file.read(size)
        if len(content) < size or file.read(1):
            raise ValueError(f"{path.name} is {'shorter' if len(content) < size else 'longer'} than its header says")
    return np.frombuffer(content, dtype).reshape(shape)

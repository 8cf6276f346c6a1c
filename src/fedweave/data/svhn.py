"""SVHN's cropped digits, which come as MATLAB files."""

from pathlib import Path

import numpy as np

from fedweave.core.memory import require_memory
from fedweave.data.samples import Categories, Samples, Targets, make_samples

_USUAL_FILES = ("train_32x32.mat", "test_32x32.mat")


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted((file for file in path.iterdir() if file.name.lower() in _USUAL_FILES), reverse=True)
    return [path] if path.suffix.lower() == ".mat" and path.exists() else []


def is_svhn(path: Path) -> bool:
    return bool(_files(path))


def read_svhn(path: Path) -> Samples:
    images, labels = zip(*map(_read_file, _files(path)), strict=True)
    # SVHN gives the digit 0 the label 10.
    digits = Categories.of(np.concatenate(labels) % 10, "the label")
    return make_samples(np.concatenate(images), Targets(digits))


def _read_file(file: Path) -> tuple[np.ndarray, np.ndarray]:
    from scipy.io import loadmat, whosmat  # a tenth of a second that other data need not pay

    try:
        shapes = {name: shape for name, shape, _ in whosmat(file)}
        require_memory(np.prod(shapes.get("X", 0), dtype=object))
        arrays = loadmat(file, variable_names=("X", "y"))
    except Exception as error:  # SciPy raises errors of many kinds on a damaged file
        raise ValueError(f"{file.name} cannot be read as a MATLAB file of version 5 to 7.2: {error}") from error
    x, y = arrays.get("X"), arrays.get("y")
    if x is None or y is None or x.ndim != 4 or not np.isin(y, range(11)).all():
        raise ValueError(
            f"{file.name} must hold SVHN's cropped digits, X (height, width, channels, rows) and y (1 to 10), "
            f"but holds {shapes or 'nothing'}"
        )
    return np.moveaxis(x, 3, 0), y.reshape(-1)

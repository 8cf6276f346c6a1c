"""A second source, whose rows gradually replace the clients' own."""

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional as F

from fedweave.core.randomness import generator
from fedweave.core.settings import Settings
from fedweave.data.preprocessing import arranged
from fedweave.data.samples import Categories, Samples
from fedweave.data.settings import DataSettings
from fedweave.data.sources import read_samples


class Drift(Settings):
    """Each row is replaced, in its turn, by one of the same class from another source."""

    path: str = Field(min_length=1, description="The second source, of arrays or images. Required.")
    features: str | None = Field(default=None, description="Its NPZ array of features.")
    label: str | None = Field(default=None, description="Its NPZ array of labels.")
    rate: float = Field(default=1.0, ge=0, description="Rows replaced per client and round.")

    def replacements(
        self, x: np.ndarray, labels: Categories, is_test: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows stored as `x` is, and each label's index into them. No row serves both to train and to test."""
        second = read_samples(
            DataSettings.model_validate({"path": self.path, "features": self.features, "label": self.label})
        )
        if not isinstance(second.x, np.ndarray):
            raise ValueError(f"{self.path}: drift needs arrays or images that fit in memory")
        chosen, random = np.empty(len(is_test), np.int64), generator(seed, "drift")
        for code in np.unique(labels.codes):
            own = labels.codes == code
            pool = random.permutation(self._rows_of(second, labels.names[code]))
            tested = min(max(round(len(pool) * is_test[own].mean()), int(is_test[own].any())), len(pool) - 1)
            for rows, share in ((own & is_test, pool[:tested]), (own & ~is_test, pool[tested:])):
                chosen[rows] = random.permutation(np.resize(share, rows.sum()))  # repeats only where rows run out
        needed, places = np.unique(chosen, return_inverse=True)
        return self._stored_like(x, second.x[needed]), places

    def _rows_of(self, second: Samples, name: object) -> np.ndarray:
        codes = [at for at, other in enumerate(second.targets.labels.names) if str(other).lower() == str(name).lower()]
        rows = np.flatnonzero(np.isin(second.targets.labels.codes, codes))
        if len(rows) < 2:
            classes = ", ".join(map(str, second.targets.labels.names[:20]))
            raise ValueError(f"{self.path}: drift needs two or more rows of class {name}; its classes are {classes}")
        return rows

    def _stored_like(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Images take the first source's size, channels and range of values."""
        if rows.shape[1:] == x.shape[1:] and (rows.dtype == x.dtype or x.ndim < 3):
            return rows
        images, channels = torch.from_numpy(arranged(rows).astype(np.float32)), arranged(x).shape[1]
        if not (images.ndim == arranged(x).ndim == 4 and (images.shape[1] in (1, channels) or channels == 1)):
            raise ValueError(f"{self.path}: rows of shape {rows.shape[1:]} cannot replace rows of shape {x.shape[1:]}")
        images = images.mean(1, keepdim=True) if channels == 1 else images
        images = F.interpolate(images, arranged(x).shape[2:], mode="bilinear", antialias=True)
        stored = np.empty((len(rows), *x.shape[1:]), np.float32)
        ranges = [[np.nanmin(values), np.nanmax(values)] for values in (rows, x)]
        (low, high), (new_low, new_high) = np.array(ranges, np.float32)
        arranged(stored)[:] = (images.numpy() - low) * ((new_high - new_low) / (high - low or 1)) + new_low
        return stored

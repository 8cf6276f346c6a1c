"""Choosing the reader for a path."""

import gzip
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fedweave.core.settings import Settings
from fedweave.data.idx import is_idx, read_idx
from fedweave.data.npz import read_npz
from fedweave.data.samples import Categories, Samples, make_samples
from fedweave.data.svhn import is_svhn, read_svhn

DIGITS = "digits"

Names = Annotated[tuple[int | str, ...], Field(min_length=1)]


class DataSettings(Settings):
    """Where the rows come from, and how they are prepared."""

    path: str = Field(default=DIGITS, min_length=1, description="An NPZ file, IDX or SVHN files, or `digits`.")
    features: str | None = Field(default=None, description="The NPZ array of features. Default: `x` or the like.")
    label: str | None = Field(default=None, description="The NPZ array of labels. Default: `y` or the like.")
    client: str | None = Field(default=None, description="The NPZ array that says whose each row is.")
    test_share: float = Field(default=0.2, ge=0, lt=1, description="The share of each client's rows kept for testing.")
    test_clients: Annotated[float, Field(gt=0, lt=1)] | Names | None = Field(
        default=None, description="Test on whole clients instead, which never train: a share of them, or their names."
    )
    min_rows: int = Field(default=1, ge=1, description="Leave out the clients that have fewer rows than this.")
    standardise: bool | Literal["imagenet"] = Field(
        default=True, description="Scale the features to mean 0 and deviation 1, or images as for ImageNet's models."
    )

    @field_validator("test_clients", mode="before")
    @classmethod
    def _one_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def is_embedded(self) -> bool:
        return self.path.lower() == DIGITS

    def read(self) -> Samples:
        try:
            return self._read(Path(self.path).expanduser())
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from error
        except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{self.path}: a file is damaged or cut short ({error})") from error

    def _read(self, path: Path) -> Samples:
        if not (self.is_embedded or path.exists()):
            raise ValueError("there is no such file or folder")
        if self.is_embedded:
            read = _digits
        elif is_svhn(path):
            read = partial(read_svhn, path)
        elif is_idx(path):
            read = partial(read_idx, path)
        else:
            if path.suffix.lower() != ".npz":
                raise ValueError(
                    "only NPZ files (*.npz), IDX files (like train-images-idx3-ubyte.gz) and SVHN's (*.mat) can be read"
                )
            return read_npz(path, self.features, self.label, self.client)
        if named := next((key for key in ("features", "label", "client") if getattr(self, key)), None):
            raise ValueError(f"this data has images and labels but no named arrays, so data.{named} does not apply")
        return read()


def _digits() -> Samples:
    """Alpaydin and Kaynak's 1,797 handwritten digits from the UCI repository, which scikit-learn ships."""
    from sklearn.datasets import load_digits  # takes most of a second to import

    digits = load_digits()
    return make_samples(digits.images, Categories.of(digits.target, "the label"))

"""NumPy's .npz and .npy files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurodnn.data.split import Data, array_split
from neurodnn.errors import NeuroDNNError


def read_npz(path: Path) -> Data:
    """Read `x` and `y`, or Keras's `x_train`, `y_train`, `x_test` and `y_test`, in any letter case."""
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        names = {name.lower(): name for name in archive.files}
        train = "_train" if "x_train" in names else ""
        splits = [
            array_split(_channels_first(archive[names[f"x{part}"]]), archive.get(names.get(f"y{part}", "")))
            for part in (train, "_test")
            if f"x{part}" in names
        ]
    if not splits:
        raise NeuroDNNError(
            f"{path} holds {', '.join(names.values()) or 'nothing'}. Name its arrays x and y, or x_train, y_train, "
            "x_test and y_test."
        )
    return Data(*splits)


def read_npy(path: Path) -> Data:
    """Map unlabelled inputs from disk."""
    with _reading(path):
        return Data(array_split(_channels_first(np.lib.format.open_memmap(path, "r"))))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise NeuroDNNError(f"Cannot read {path}: {error}. Save it again, with arrays of numbers only.") from error


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Bring 8-bit `[N, H, W]` and any `[N, H, W, 1 or 3]` images to `[N, C, H, W]`."""
    if x.ndim == 3 and x.dtype == np.uint8:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        return x.transpose(0, 3, 1, 2)
    return x

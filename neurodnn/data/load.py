"""`load_data`: choose a reader by name or by what a path holds."""

from pathlib import Path

import numpy as np

from neurodnn.data.idx import idx_files, read_idx
from neurodnn.data.images import read_images
from neurodnn.data.npz import read_npy, read_npz
from neurodnn.data.split import Data, array_split
from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike


def load_data(source: PathLike) -> Data:
    """Open "digits", a folder of IDX files, a folder of images, or an .npz or .npy file."""
    if source == "digits":
        return _digits()
    path = Path(source).expanduser()
    if path.is_dir():
        return read_idx(path) if idx_files(path) else read_images(path)
    if not path.exists():
        raise NeuroDNNError(f"There is no data at {path}. Check the path.")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    raise NeuroDNNError(f"Cannot read {path} as data. Give a folder of IDX files or images, or an .npz or .npy file.")


def _digits() -> Data:
    """The UCI digits of Alpaydin and Kaynak, `[1, 8, 8]` in [0, 1], with a fixed fifth held out."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.images[:, None] / 16).astype(np.float32), digits.target
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])
    classes = tuple("0123456789")
    return Data(array_split(x[train], y[train], classes), array_split(x[test], y[test], classes))

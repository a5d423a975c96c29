"""Folders of IDX files, as MNIST and its relatives come."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurodnn.data.split import Data, Split, array_split
from neurodnn.errors import NeuroDNNError

_NAME = re.compile(r"(?!\.)(?P<split>.*?)(?P<kind>images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files by (name prefix, "images" or "labels")."""
    matches = ((_NAME.fullmatch(path.name), path) for path in sorted(folder.iterdir(), reverse=True) if path.is_file())
    return {(match["split"].lower(), match["kind"].lower()): path for match, path in matches if match}


def read_idx(folder: Path) -> Data:
    files = idx_files(folder)
    prefixes = sorted(prefix for prefix, kind in files if kind == "images")
    tests = [prefix for prefix in prefixes if "test" in prefix or "t10k" in prefix]
    trains = [prefix for prefix in prefixes if prefix not in tests]
    if not prefixes or len(tests) > 1 or len(trains) > 1:
        raise NeuroDNNError(
            f"{folder} holds {len(prefixes)} IDX image files. Keep one for training, one for testing, or one of each."
        )

    def split(prefix: str) -> Split:
        images, labels = _read(files[prefix, "images"]), files.get((prefix, "labels"))
        return array_split(images[:, None] if images.ndim == 3 else images, labels and _read(labels).astype(np.int64))

    return Data(*map(split, trains + tests))


def _read(path: Path) -> NDArray[Any]:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise NeuroDNNError(f"Cannot read {path}: {error}. Download it again.") from error
    header = 4 + 4 * int.from_bytes(raw[3:4])
    shape = [int.from_bytes(raw[at : at + 4]) for at in range(4, header, 4)]
    if not raw.startswith(_UNSIGNED_BYTES) or not 1 <= len(shape) <= 4 or len(raw) != header + math.prod(shape):
        raise NeuroDNNError(f"{path} is not a whole IDX file of unsigned bytes. Download it again.")
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)

"""The binary versions of CIFAR-10 and CIFAR-100: records of label bytes and then 3 x 32 x 32 pixels."""

import math
import re
from typing import NamedTuple

import numpy as np

from neurodnn.data.split import Data, Split, array_split
from neurodnn.data.tree import Name, Tree
from neurodnn.errors import NeuroDNNError

_SHAPE = 3, 32, 32


class _Version(NamedTuple):
    """`splits` are patterns of file names. The last label byte is the class."""

    splits: tuple[str, str]
    names: str
    label_bytes: int
    classes: int


_VERSIONS = (
    _Version((r"data_batch_\d\.bin", r"test_batch\.bin"), "batches.meta.txt", 1, 10),
    _Version((r"train\.bin", r"test\.bin"), "fine_label_names.txt", 2, 100),
)
_PICKLED = re.compile(r"data_batch_\d|test_batch|train|test")


def read_cifar(tree: Tree) -> Data | None:
    """None, if the tree has no CIFAR batches."""
    for version in _VERSIONS:
        found = [[name for name in tree.files if re.fullmatch(split, name[-1])] for split in version.splits]
        if any(found):
            return Data(*(_split(tree, names, version) for names in found if names))
    if any(_PICKLED.fullmatch(name[-1]) for name in tree.files):
        raise NeuroDNNError(
            f"{tree.root} is CIFAR's Python version, whose pickles can run code when opened. Give the binary version."
        )
    return None


def _split(tree: Tree, names: list[Name], version: _Version) -> Split:
    width, parts = version.label_bytes + math.prod(_SHAPE), []
    for name in names:
        raw = np.frombuffer(tree.read(name), np.uint8)
        if not len(raw) or len(raw) % width or raw[version.label_bytes - 1 :: width].max() >= version.classes:
            raise NeuroDNNError(f"{tree.place(name)} is not a whole CIFAR-{version.classes} batch. Download it again.")
        parts.append(raw.reshape(-1, width))
    labels, pixels = np.hsplit(np.concatenate(parts), [version.label_bytes])
    listing = *names[0][:-1], version.names
    classes = tuple(tree.read(listing).decode(errors="replace").split()) if listing in tree.files else ()
    named = len(classes) == version.classes
    return array_split(pixels.reshape(-1, *_SHAPE), labels[:, -1].astype(np.int64), classes if named else ())

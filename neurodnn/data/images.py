"""Folders of images: `SPLIT/CLASS/image`, `CLASS/image`, or unlabelled images alone. Files are read on demand."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from neurodnn.data.split import Data, Indices, Split
from neurodnn.errors import NeuroDNNError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TRAIN = ("train", "training", "calibration")
_TEST = ("test", "testing", "val", "valid", "validation")
_MODE_SAMPLE = 64


def read_images(root: Path) -> Data:
    """Classes are numbered in the alphabetical order of their folders, over both splits."""
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    named = [next((folders[name] for name in names if name in folders), None) for names in (_TRAIN, _TEST)]
    listings = [_list(folder) for folder in [folder for folder in named if folder] or [root]]
    classes = tuple(sorted({name for listing in listings for _, name in listing if name}))
    numbers = {name: number for number, name in enumerate(classes)}
    mode, size = _format([path for listing in listings for path, _ in listing])

    def split(listing: list[tuple[Path, str]]) -> Split:
        labels = np.array([numbers[name] for _, name in listing]) if listing[0][1] else None

        def fetch(indices: Indices) -> tuple[Any, Any]:
            x = np.stack([_pixels(listing[i][0], mode, size) for i in indices])
            return x, None if labels is None else labels[indices]

        return Split(len(listing), fetch, classes)

    return Data(*map(split, listings))


def _list(folder: Path) -> list[tuple[Path, str]]:
    """Each image with its class name, which is empty when the folder has no class folders."""
    labelled, loose = [], []
    for path in sorted(folder.rglob("*")):
        parts = path.parts[len(folder.parts) :]
        if path.suffix.lower() in _SUFFIXES and not any(part.startswith((".", "__MACOSX")) for part in parts):
            if len(parts) > 1:
                labelled.append((path, parts[0]))
            else:
                loose.append((path, ""))
    if not labelled and not loose:
        raise NeuroDNNError(f"{folder} holds no images and no IDX files. Check the path.")
    return labelled or loose


def _format(paths: list[Path]) -> tuple[str, tuple[int, int]]:
    """The mode and size to read all images in: grey, unless any of an even sample is in colour."""
    formats = []
    for path in paths[:: max(1, len(paths) // _MODE_SAMPLE)]:
        with _opened(path) as image:
            formats.append((Image.getmodebase(image.mode), image.size))
    return "L" if all(base == "L" for base, _ in formats) else "RGB", formats[0][1]


def _pixels(path: Path, mode: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    with _opened(path) as image:
        if image.size != size:
            raise NeuroDNNError(
                f"{path} is {image.width}x{image.height}, but the first image is {size[0]}x{size[1]}. "
                "Resize the images to the size that the model takes."
            )
        if image.mode.startswith(("I", "F")):
            raise NeuroDNNError(f"{path} has more than 8 bits a channel. Scale such images into an .npz file.")
        return np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise NeuroDNNError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error

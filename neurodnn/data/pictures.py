"""Pillow images as arrays of one mode and size."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Shape


def is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image)


def usual_shape(pictures: Iterable[Image.Image]) -> Shape:
    """`[C, H, W]`: the commonest size, in grey unless any picture is in colour."""
    bases, sizes = zip(*((Image.getmodebase(picture.mode), picture.size) for picture in pictures), strict=True)
    width, height = Counter(sizes).most_common(1)[0][0]
    return 1 if set(bases) == {"L"} else 3, height, width


def pixels(picture: Image.Image, shape: Shape) -> NDArray[np.uint8]:
    """`[C, H, W]`. A picture of another size is scaled to cover it, and cropped about its centre."""
    channels, height, width = shape
    if picture.mode.startswith(("I", "F")):
        place = picture.info.get("path", "An image")
        raise NeuroDNNError(f"{place} has more than 8 bits a channel. Scale such images into an .npz file.")
    # Pillow warns if a palette's transparency is dropped in one step.
    picture = (picture.convert("RGBA") if picture.mode == "P" else picture).convert("L" if channels == 1 else "RGB")
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)

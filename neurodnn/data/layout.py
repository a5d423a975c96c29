"""Bringing samples to the shape that a model takes, where only one arrangement of their values can be meant."""

import math
from typing import Any

from numpy.typing import NDArray

from neurodnn.data.split import Indices, Split
from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Shape, squeezed

# Grey and colour.
CHANNELS = (1, 3)


def layouts(shape: Shape) -> list[Shape]:
    """The shapes that a sample can be given in, its own first."""
    found = [shape, (1, *shape)]
    if len(shape) == 3 and shape[0] in CHANNELS:
        found.append((*shape[1:], shape[0]))
    if len(shape) == 3 and shape[2] in CHANNELS:
        found.append((shape[2], *shape[:2]))
    plain = squeezed(shape)
    if len(plain) == 1 and (side := math.isqrt(plain[0])) ** 2 == plain[0]:
        found += [(1, side, side), (side, side, 1), (side, side)]
    if len(plain) <= 2:
        # With channels, a flat row could hold them in either order.
        found += [plain or (1,), (*plain, 1), *([(math.prod(plain),)] if len(plain) < len(shape) else [])]
    return list(dict.fromkeys(found))


def offered_shapes(split: Split) -> list[Shape]:
    """The shapes that `fitted` can give without resizing, the split's own first."""
    shape = split.shape
    modes = [(channels, *shape[1:]) for channels in CHANNELS] if split.redrawn else []
    return list(dict.fromkeys(layout for drawn in (shape, *modes) for layout in layouts(drawn)))


def fitted(split: Split, shape: Shape) -> Split:
    """The split in `shape`, or as it is if it has no such form."""
    if split.redrawn and (drawn := picture_shape(shape)):
        split = split.redrawn(drawn)

    def fetch(indices: Indices) -> tuple[Any, Any]:
        x, y = split.read(indices)
        return laid_out(x, shape), y

    return Split(len(split), fetch, split.classes)


def in_order(split: Split, columns: tuple[str, ...]) -> Split:
    """A table's named columns, in the order that a model learned. Columns under other names go by position."""
    if not columns or split.columns in ((), columns):
        return split
    places = {name: place for place, name in enumerate(split.columns)}
    if missing := [name for name in columns if name not in places]:
        if any(places.get(name, place) != place for place, name in enumerate(columns)):
            raise NeuroDNNError(f"The table has no column {missing[0]!r}, and others have moved. Give it that column.")
        return split
    order = [places[name] for name in columns]

    def fetch(indices: Indices) -> tuple[Any, Any]:
        x, y = split.read(indices)
        return x[:, order], y

    return Split(len(split), fetch, split.classes, columns=columns)


def laid_out(x: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """A batch in `shape`, or as it is if it has no such form."""
    own = x.shape[1:]
    if own == shape:
        return x
    if squeezed(own) != squeezed(shape) and len(own) == len(shape) == 3 and shape in layouts(own):
        return x.transpose(0, 2, 3, 1) if shape == (*own[1:], own[0]) else x.transpose(0, 3, 1, 2)
    # A row of a table may be a grey image or a signal of any extent.
    row = len(own) == 1 and own[0] == math.prod(shape) and 1 in shape
    return x.reshape(len(x), *shape) if row or shape in layouts(own) else x


def picture_shape(shape: Shape) -> Shape | None:
    """The `[C, H, W]` of the picture that a model of this input takes, if it takes one."""
    if len(shape) == 2:
        return 1, *shape
    return next((drawn for drawn in layouts(shape) if len(drawn) == 3 and drawn[0] in CHANNELS), None)

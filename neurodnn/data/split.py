"""Data sets as the rest of the package sees them: splits that are read a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Shape

Indices = NDArray[np.intp]


class Batch(NamedTuple):
    """Inputs `[N, ...]`, with their labels or regression targets where there are any."""

    x: NDArray[np.float32]
    y: NDArray[Any] | None


@dataclass(frozen=True)
class Split:
    """`size` samples, of which `fetch` reads those at some indices. `x, y = split` reads them all.

    Pictures have no fixed size or mode, so theirs has `redrawn`: the same split at another `[C, H, W]`.
    A table with a header has the names of its input `columns`.
    """

    size: int
    fetch: Callable[[Indices], tuple[Any, Any]]
    classes: tuple[str, ...] = ()
    redrawn: Callable[[Shape], "Split"] | None = None
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.size:
            raise NeuroDNNError("The data holds no samples. Give at least one.")

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read(np.arange(self.size)))

    @property
    def shape(self) -> Shape:
        return tuple(self.read(np.arange(1)).x.shape[1:])

    def read(self, indices: Indices) -> Batch:
        return as_batch(*self.fetch(indices))

    def subset(self, indices: Indices) -> "Split":
        return Split(len(indices), lambda chosen: self.fetch(indices[chosen]), self.classes, None, self.columns)


@dataclass(frozen=True)
class Data:
    """A data set's splits. Data that comes undivided is all `train`."""

    train: Split
    test: Split | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes


def as_array(values: Any) -> NDArray[Any]:
    """View a tensor, array or nested list as an array of real numbers."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise NeuroDNNError("The samples differ in shape. Bring them to one shape.") from error
    if array.dtype.kind not in "biuf":
        raise NeuroDNNError(f"The data holds {array.dtype.name} values. Give numbers, as an array or a tensor.")
    return array


def as_batch(x: Any, y: Any) -> Batch:
    """Check a batch and bring it to float32, scaling 8-bit images to [0, 1]."""
    x, y = _paired(x, y)
    if x.dtype == np.uint8:
        return Batch(np.divide(x, 255, dtype=np.float32), y)
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not np.isfinite(x).all():
        raise NeuroDNNError("The data holds NaN or infinite values. Remove or fill in those samples.")
    return Batch(x, y)


def array_split(x: Any, y: Any = None, classes: tuple[str, ...] = ()) -> Split:
    x, y = _paired(x, y)
    return Split(len(x), lambda indices: (x[indices], None if y is None else y[indices]), classes)


def _paired(x: Any, y: Any) -> tuple[NDArray[Any], NDArray[Any] | None]:
    x, y = as_array(x), None if y is None else as_array(y)
    if x.shape[:1] == (0,):
        raise NeuroDNNError("The data holds no samples. Give at least one.")
    if x.ndim < 2 or not x.size:
        raise NeuroDNNError(f"The inputs have shape {x.shape}. Give a batch [N, ...], even for one sample.")
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise NeuroDNNError(f"There are {len(x)} samples, but the labels have shape {y.shape}. Give one for each.")
    return x, y

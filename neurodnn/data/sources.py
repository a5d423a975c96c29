"""One way to read whatever a caller passes as data: arrays, pairs, paths, Datasets and DataLoaders."""

import bisect
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from neurodnn.data.load import load_data
from neurodnn.data.split import Batch, Data, Indices, Split, array_split, as_array, as_batch
from neurodnn.errors import NeuroDNNError

Part = Literal["train", "test"]

BATCH_VALUES = 1 << 21
POOL = 8192


@dataclass(frozen=True)
class Stream:
    """Batches that can only be read in order, as a DataLoader gives them."""

    items: Iterable[Any]
    batched: bool
    classes: tuple[str, ...]

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for item in self.items:
            empty = False
            yield as_batch(*(_unpack(item) if self.batched else _stack([item])))
        if empty:
            raise NeuroDNNError("The data holds no samples. Give at least one.")


def as_source(data: Any, part: Part) -> Split | Stream:
    """The given part of `data`; everything, where it has no such part."""
    if isinstance(data, str | os.PathLike):
        data = load_data(data)
    if isinstance(data, Data):
        return data.test if part == "test" and data.test else data.train
    if isinstance(data, Split | Stream):
        return data
    if isinstance(data, tuple) and len(data) == 2:
        return array_split(*data)
    if hasattr(data, "__array__"):
        return array_split(data)
    if isinstance(data, list):
        return _from_list(data)
    classes = tuple(map(str, getattr(getattr(data, "dataset", data), "classes", ())))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable):
        return Split(len(data), lambda indices: _stack([data[int(i)] for i in indices]), classes)
    if isinstance(data, Iterable) and not isinstance(data, dict):
        # An IterableDataset yields single samples, and inherits __getitem__; a DataLoader yields batches.
        return Stream(data, not hasattr(data, "__getitem__"), classes)
    raise NeuroDNNError(
        f"A {type(data).__name__} is not data. Give an array or tensor, a pair (x, y), a path, a Dataset or a "
        "DataLoader."
    )


def as_data(data: Any) -> Data:
    """`data` with random access to its samples. A stream is read into memory."""
    if isinstance(data, str | os.PathLike):
        return load_data(data)
    if isinstance(data, Data):
        return data
    source = as_source(data, "train")
    return Data(source if isinstance(source, Split) else array_split(*_join(list(source)), source.classes))


def batches(source: Split | Stream) -> Iterator[Batch]:
    """Every sample in order, in batches of a few megabytes."""
    if isinstance(source, Split):
        size = max(1, BATCH_VALUES // max(1, source.read(np.arange(1)).x.size))
        for first in range(0, len(source), size):
            yield source.read(np.arange(first, min(first + size, len(source))))
        return
    held: list[Batch] = []
    values = 0
    for batch in source:
        held.append(batch)
        values += batch.x.size
        if values >= BATCH_VALUES:
            yield _join(held)
            held, values = [], 0
    if held:
        yield _join(held)


def calibration_sample(source: Split | Stream, limit: int) -> Batch:
    """At most `limit` samples, chosen and ordered by their content, so that batch size and order do not matter.

    Past POOL samples, they come from a seeded draw of that many, or from a stream's first ones.
    """
    if isinstance(source, Split) and len(source) > POOL:
        source = source.subset(np.sort(np.random.default_rng(0).choice(len(source), POOL, replace=False)))
    kept: list[tuple[bytes, Batch]] = []
    singles = (
        Batch(x[i : i + 1], None if y is None else y[i : i + 1]) for x, y in batches(source) for i in range(len(x))
    )
    for single in islice(singles, POOL):
        key = hashlib.sha1(single.x.tobytes(), usedforsecurity=False).digest()
        if len(kept) < limit or key < kept[-1][0]:
            bisect.insort(kept, (key, Batch(single.x.copy(), single.y)), key=itemgetter(0))
            del kept[limit:]
    return _join([single for _, single in kept])


def sample(source: Split | Stream, limit: int) -> Batch:
    """At most `limit` samples: a seeded draw, since files are often sorted by class, or a stream's first ones."""
    if isinstance(source, Split):
        chosen: Indices = np.random.default_rng(0).choice(len(source), min(limit, len(source)), replace=False)
        return source.read(np.sort(chosen))
    held: list[Batch] = []
    for x, y in source:
        held.append(Batch(x[:limit], None if y is None else y[:limit]))
        limit -= len(x)
        if limit <= 0:
            break
    return _join(held)


def _from_list(items: list[Any]) -> Split | Stream:
    """A list of samples, of (sample, label) pairs, or of (batch, labels) pairs."""
    if not items or not isinstance(items[0], tuple | list) or np.ndim(items[0][0]) == 0:
        return array_split(items)
    x, y = _unpack(items[0])
    if y is None or np.shape(y)[:1] == np.shape(x)[:1]:
        return Stream(items, True, ())
    return array_split(*_stack(items))


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _stack(items: list[Any]) -> tuple[Any, Any]:
    xs, ys = zip(*map(_unpack, items), strict=True)
    return as_array([as_array(x) for x in xs]), None if ys[0] is None else as_array([as_array(y) for y in ys])


def _join(held: list[Batch]) -> Batch:
    if len({batch.x.shape[1:] for batch in held}) > 1:
        raise NeuroDNNError("The samples differ in shape. Bring them to one shape.")
    xs, ys = zip(*held, strict=True)
    return Batch(np.concatenate(xs), None if ys[0] is None else np.concatenate(ys))

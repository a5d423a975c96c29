"""Input that changes from step to step. Data sets always give it as `[N, time, ...]`; arrays may have time first."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from neurodnn.data.sources import Part, Stream, as_source
from neurodnn.data.split import Batch, Split, array_split, as_array
from neurodnn.errors import NeuroDNNError
from neurodnn.ir.coding import Encoder
from neurodnn.ir.linear import Array, squeezed

# Bytes that never exceed this count spikes. No set of pictures is so dark.
MAX_COUNT = 31


def source_for(encoder: Encoder, data: Any, part: Part) -> Split | Stream:
    """`data`, in the form that a network was converted with, as samples for its encoder.

    A network for still samples that runs for several steps also takes a train `[time, N, ...]` of that length.
    """
    x, y = arrays_of(data)
    counts = encoder.time_axis is not None and (encoder.spiking or encoder.high.max() > 1)
    if x is None:
        source = as_source(data, part, encoder.sample_shape, encoder.columns)
        if not counts:
            return source
        return counted(source) if isinstance(source, Split) else _CountedStream(source, True, source.classes)
    shape, axis = tuple(x.shape), encoder.time_axis
    if axis is None:
        longer = len(shape) == len(encoder.shape) + 2 and squeezed(shape[2:]) == squeezed(encoder.shape)
        if not (longer and shape[0] == encoder.duration > 1 and squeezed(shape[1:]) != squeezed(encoder.shape)):
            return as_source(data, part, encoder.shape)
        axis, counts = 0, True
    if axis == 1 and squeezed(shape[1:]) in (squeezed(encoder.sample_shape), (math.prod(encoder.sample_shape),)):
        # A picture may be given whole to a network that reads it row by row.
        x = x.reshape(len(x), *encoder.sample_shape)
    elif len(shape) < 2 or shape[axis] != encoder.duration or squeezed(shape[2:]) != squeezed(encoder.shape):
        axes = [encoder.duration, "N"] if axis == 0 else ["N", encoder.duration]
        wanted = ", ".join(map(str, [*axes, *encoder.shape]))
        raise NeuroDNNError(f"The network takes trains [{wanted}], but the data has shape {shape}. Give that form.")
    x = as_array(x)
    return train_split(x.astype(np.int16) if counts and x.dtype == np.uint8 else x, y, axis)


def arrays_of(data: Any) -> tuple[Any, Any]:
    """The inputs and any labels, if `data` is an array or a tensor, alone or in a pair. Otherwise, None twice."""
    x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    return (x, y) if hasattr(x, "ndim") else (None, None)


def train_split(x: Any, y: Any, time_axis: int) -> Split:
    return array_split(np.moveaxis(as_array(x), time_axis, 1), y)


def are_scaled_counts(x: Array) -> bool:
    """Whether these are spike counts that came as bytes, and so were scaled as 8-bit pictures are."""
    return bool(0 < x.max() * 255 < MAX_COUNT + 0.5 and np.abs(x * 255 - np.rint(x * 255)).max() < 1e-4)


def counted(split: Split) -> Split:
    """The split with that scaling undone."""
    return Split(len(split), lambda indices: _counted(split.read(indices)), split.classes)


class _CountedStream(Stream):
    def __iter__(self) -> Iterator[Batch]:
        return map(_counted, self.items)


def _counted(batch: Batch) -> Batch:
    return Batch(np.rint(batch.x * 255), batch.y) if are_scaled_counts(batch.x) else batch

"""Input that changes from step to step. Data sets always give it as `[N, time, ...]`; arrays may have time first."""

from typing import Any

import numpy as np

from neurodnn.data.sources import Part, Stream, as_source
from neurodnn.data.split import Split, array_split, as_array
from neurodnn.errors import NeuroDNNError
from neurodnn.ir.coding import Encoder
from neurodnn.ir.linear import squeezed


def source_for(encoder: Encoder, data: Any, part: Part) -> Split | Stream:
    """`data`, in the form that a network was converted with, as samples for its encoder.

    A network for still samples that runs for several steps also takes a train `[time, N, ...]` of that length.
    """
    x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if not hasattr(x, "ndim"):
        return as_source(data, part, encoder.sample_shape)
    shape, axis = tuple(x.shape), encoder.time_axis
    if axis is None:
        longer = len(shape) == len(encoder.shape) + 2 and squeezed(shape[2:]) == squeezed(encoder.shape)
        if not (longer and shape[0] == encoder.duration > 1 and squeezed(shape[1:]) != squeezed(encoder.shape)):
            return as_source(data, part, encoder.shape)
    axis = axis or 0
    if len(shape) < 2 or shape[axis] != encoder.duration or squeezed(shape[2:]) != squeezed(encoder.shape):
        axes = [encoder.duration, "N"] if axis == 0 else ["N", encoder.duration]
        wanted = ", ".join(map(str, [*axes, *encoder.shape]))
        raise NeuroDNNError(f"The network takes trains [{wanted}], but the data has shape {shape}. Give that form.")
    return train_split(x, y, axis)


def train_split(x: Any, y: Any, time_axis: int) -> Split:
    """Bytes here count spikes, and are not scaled as 8-bit images are."""
    x = np.moveaxis(as_array(x), time_axis, 1)
    return array_split(x.astype(np.int16) if x.dtype == np.uint8 else x, y)

"""The host's two ends of a network: inputs to graded spikes, and voltages to outputs."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Array, Shape, frozen, grid, squeezed

Activation = Literal["none", "softmax", "log_softmax", "sigmoid"]

# Inputs this many times larger than any seen in calibration are in other units.
FOREIGN_SCALE = 16


@dataclass(frozen=True, eq=False)
class Encoder:
    """Sends `clip(round((x - low) * gain), -limit, limit)` as graded spikes, on steps 0 to `duration - 1`.

    `low`, `high` and `gain` hold one float32 a channel; `low` and `high` are the calibration data's range.
    A still sample is sent again on every step, and a train has a frame for each. A network that was made for trains
    has a `time_axis`: 0 if arrays come to it as `[time, N, ...]`, and 1 if they come as `[N, time, ...]`.
    `columns` names the inputs, if the calibration data was a table with a header.
    """

    shape: Shape
    low: Array
    high: Array
    gain: Array
    limit: int
    duration: int = 1
    time_axis: int | None = None
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("low", "high", "gain"):
            object.__setattr__(self, name, frozen(np.asarray(getattr(self, name), np.float32)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sample_shape(self) -> Shape:
        return self.shape if self.time_axis is None else (self.duration, *self.shape)

    @property
    def spiking(self) -> bool:
        """Whether the input is spikes already, and is sent as it is."""
        return self.time_axis is not None and bool(((self.low == 0) & (self.high == 1) & (self.gain == 1)).all())

    @property
    def largest_input(self) -> float:
        return FOREIGN_SCALE * float(max(np.abs(self.low).max(), np.abs(self.high).max()))

    def check_shape(self, x: Array) -> None:
        """Axes of length 1 may come and go."""
        if squeezed(x.shape[1:]) not in (squeezed(self.sample_shape), squeezed((self.duration, *self.shape))):
            raise NeuroDNNError(
                f"The network takes samples of shape {self.sample_shape}, but the data has shape {x.shape}. "
                "Give a batch [N, ...] in the form that it was converted with."
            )

    def encode(self, x: Array) -> Array:
        """Float32 `[N, *shape]` to int16 `[N, size]`, or trains `[N, duration, *shape]` to `[N, duration, size]`."""
        self.check_shape(x)
        if self.spiking and (x != np.rint(x)).any():
            raise NeuroDNNError("The network takes spikes, but the input has fractions. Give 0 or 1, as floats.")
        if max(x.max(), -x.min()) > self.largest_input:
            raise NeuroDNNError(
                f"The input spans {x.min():g} to {x.max():g}, far outside the calibrated {self.low.min():g} to "
                f"{self.high.max():g}. Scale it as the calibration data was scaled."
            )
        codes = x.reshape(-1, len(self.low), self.size // len(self.low)) - self.low[:, None]
        codes *= self.gain[:, None]
        np.rint(codes, out=codes).clip(-self.limit, self.limit, out=codes)
        return codes.astype(np.int16).reshape(len(x), *([-1] * (len(codes) > len(x))), self.size)

    def synthesise(self, count: int, seed: int) -> Array:
        """Seeded patchy noise over the calibrated range: test inputs that give away no calibration sample."""
        rng = np.random.default_rng(seed)
        if self.spiking:
            return (rng.random((count, *self.sample_shape)) < 0.2).astype(np.float32)
        count *= math.prod(self.sample_shape) // self.size
        channels, height, width = grid(self.shape)
        patches = rng.random((count, channels, 4, 4))[:, :, np.arange(height) * 4 // height]
        patches = patches[..., np.arange(width) * 4 // width]
        level = 0.8 * patches + 0.2 * rng.random(patches.shape)
        x = self.low[:, None] + (self.high - self.low)[:, None] * level.reshape(count, len(self.low), -1)
        return np.asarray(x, np.float32).reshape(-1, *self.sample_shape)


@dataclass(frozen=True, eq=False)
class Readout:
    """The output is `activation(voltage * scale + offset)`, from a population's voltage at its last step.

    `scale` and `offset` hold one float64 a neuron. A softmax runs along `axis` of `[N, *shape]`.
    """

    population: str
    shape: Shape
    scale: Array
    offset: Array
    activation: Activation = "none"
    axis: int = 1

    def __post_init__(self) -> None:
        for name in ("scale", "offset"):
            object.__setattr__(self, name, frozen(np.asarray(getattr(self, name), np.float64)))

    @property
    def channels(self) -> int:
        """A classifier has one for each class, or one for two classes."""
        return grid(self.shape)[0]

    def scores(self, voltage: Array) -> Array:
        """Integer `[N, size]` to `[N, *shape]`, before the activation."""
        return np.asarray(voltage * self.scale + self.offset).reshape(len(voltage), *self.shape)

    def decode(self, voltage: Array) -> Array:
        return activate(self.scores(voltage), self.activation, self.axis).astype(np.float32)


def activate(values: Array, activation: Activation, axis: int) -> Array:
    if activation == "none":
        return values
    logarithm = values - (
        np.logaddexp(0, values) if activation == "sigmoid" else np.logaddexp.reduce(values, axis, keepdims=True)
    )
    return np.asarray(logarithm if activation == "log_softmax" else np.exp(logarithm))

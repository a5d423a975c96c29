"""The integer spiking network: what the simulator runs, and what every exporter writes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike
from neurodnn.ir.coding import Encoder, Readout
from neurodnn.ir.linear import Array, Linear, Pair, Shape, frozen
from neurodnn.ir.neuron import FULL_DECAY
from neurodnn.ir.validate import CLOCK, INPUT, validate

__all__ = ["CLOCK", "INPUT", "Network", "Population", "Projection"]

ZERO = frozen(np.zeros(1, np.int32))


@dataclass(frozen=True, eq=False)
class Population:
    """Neurons that run for `duration` steps from step `start` of each sample, from zero current.

    `threshold`, `bias` and `initial` are in voltage units. Arrays hold one value for all, one a channel or one a
    neuron. The last four fields are what stock Lava neurons lack, and lowering removes them:

    - `initial`: the voltage before the first step.
    - `window`: the steps [open, close) outside which no neuron fires.
    - `drive`: a weight received on every step.
    - `subtract`: a weight taken off on the step after each spike. Where the current is the membrane, this is reset
      by subtraction.
    """

    name: str
    shape: Shape
    start: int
    duration: int
    threshold: int = 0
    bias: Array = field(default_factory=lambda: ZERO)
    current_decay: int = FULL_DECAY
    voltage_decay: int = 0
    initial: Array = field(default_factory=lambda: ZERO)
    window: Pair | None = None
    drive: Array = field(default_factory=lambda: ZERO)
    subtract: Array = field(default_factory=lambda: ZERO)

    def __post_init__(self) -> None:
        for name in ("bias", "initial", "drive", "subtract"):
            object.__setattr__(self, name, frozen(np.ravel(getattr(self, name))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        return self.start + self.duration

    @property
    def decays(self) -> Pair:
        return self.current_decay, self.voltage_decay

    @property
    def leakless(self) -> bool:
        """Whether the voltage is simply the sum of all that arrived, and of the bias."""
        return self.decays == (FULL_DECAY, 0) and not (self.drive.any() or self.subtract.any())

    @property
    def firing(self) -> range:
        """The steps on which it can fire."""
        return range(*self.window or (self.start, self.stop))

    def each(self, values: Array) -> Array:
        """Spread one value, or one a channel, over the neurons."""
        return np.repeat(values.astype(np.int64), self.size // values.size)


@dataclass(frozen=True, eq=False)
class Projection:
    """Delivers `synapses(spikes) * 2 ** exponent`, rounded down, `delay` steps after the spikes.

    The source is an earlier population, the target itself, INPUT (the encoder's graded spikes) or CLOCK (the
    network's clock lines).
    """

    source: str
    target: str
    synapses: Linear
    exponent: int = 0
    delay: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """Populations in feed-forward order, with their projections and the host's encoder and read-out.

    `steps` is the largest spike count of an activation, and `period` the number of steps between samples.
    Each `clock` line fires on the steps [first, stop) of every period. `ledger` is what conversion measured on the
    calibration data. `own_target` holds the values of a target that came from a user's file.
    """

    encoder: Encoder
    populations: tuple[Population, ...]
    projections: tuple[Projection, ...]
    readout: Readout
    steps: int
    period: int
    schedule: str = "staged"
    target: str = "loihi2"
    voltage_bits: int = 24
    clock: tuple[Pair, ...] = ()
    classes: tuple[str, ...] = ()
    ledger: Mapping[str, Any] = field(default_factory=dict)
    own_target: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate(self)

    def __repr__(self) -> str:
        neurons = sum(population.size for population in self.populations)
        return (
            f"<Network for {self.target}: {neurons:,} neurons in {len(self.populations)} populations, "
            f"{self.schedule}, steps={self.steps}, latency={self.latency}, period={self.period}>"
        )

    @property
    def latency(self) -> int:
        """Steps from a sample's input to its output."""
        return self.population(self.readout.population).stop

    @property
    def voltage_limit(self) -> int:
        return (1 << self.voltage_bits - 1) - 1

    def ticks(self, step: int) -> Array:
        """Which clock lines fire on a step."""
        return np.array([(step - first) % self.period < stop - first for first, stop in self.clock], bool)

    def population(self, name: str) -> Population:
        return next(population for population in self.populations if population.name == name)

    def incoming(self, population: Population) -> list[Projection]:
        return [projection for projection in self.projections if projection.target == population.name]

    def sending(self, projection: Projection) -> range:
        """The steps on which the source can send a spike that arrives while the target runs."""
        target = self.population(projection.target)
        first, stop = target.start - projection.delay, target.stop - projection.delay
        if projection.source == CLOCK:
            return range(first, stop)
        sent = self.firing(projection.source)
        return range(max(first, sent.start), min(stop, sent.stop))

    def firing(self, source: str) -> range:
        """The steps on which the input, or a population, can send spikes."""
        return range(self.encoder.duration) if source == INPUT else self.population(source).firing

    def save(self, path: PathLike) -> None:
        """Write one file that `neurodnn.load` reads. It holds numbers and text only."""
        from neurodnn.ir.storage import save

        save(self, path)


def as_network(network: object) -> Network:
    if not isinstance(network, Network):
        raise NeuroDNNError(f"A {type(network).__name__} is not a spiking network. Get one from `convert` or `load`.")
    return network

"""A chip's integer ranges, as data."""

import tomllib
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.network import Network
from neurodnn.ir.neuron import WEIGHT_UNIT


@dataclass(frozen=True)
class Target:
    """See loihi2.toml for each field's meaning and source."""

    name: str
    weight_bits: int
    mixed_weight_step: int
    min_exponent: int
    max_exponent: int
    max_delay: int
    input_bits: int
    voltage_bits: int
    bias_bits: int
    max_bias_exponent: int
    threshold_bits: int
    min_current_decay: int
    max_voltage_decay: int
    power_of_two_period: bool

    @property
    def max_weight(self) -> int:
        """The largest weight that fits whatever the other weights' signs."""
        return (1 << self.weight_bits) - self.mixed_weight_step

    @property
    def max_input(self) -> int:
        return (1 << self.input_bits - 1) - 1

    @property
    def max_bias(self) -> int:
        return (1 << self.bias_bits - 1) - 1

    @property
    def max_pulse(self) -> int:
        """The most that one synapse can deliver on one step."""
        return min(self.max_weight << self.max_exponent, self.max_input // self.pulse_step * self.pulse_step)

    @property
    def pulse_step(self) -> int:
        """The resolution of a synapse at the largest exponent."""
        return self.mixed_weight_step << self.max_exponent

    @property
    def max_sum(self) -> int:
        """The largest voltage, in units of weight."""
        return ((1 << self.voltage_bits - 1) - 1) // WEIGHT_UNIT

    def record(self) -> dict[str, Any]:
        """What a network keeps as its `own_target`, so that it does not depend on the user's file."""
        return {} if self.name in _built_in() and self == load_target(self.name) else asdict(self)

    def period(self, steps: int) -> int:
        """The shortest period of at least `steps`."""
        return 1 << (steps - 1).bit_length() if self.power_of_two_period else steps


def target_of(network: Network) -> Target:
    return Target(**network.own_target) if network.own_target else load_target(network.target)


def _built_in() -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


@cache
def load_target(name: str) -> Target:
    files = _built_in()
    if name not in files:
        raise NeuroDNNError(f"There is no target {name!r}. Choose from {', '.join(sorted(files))}.")
    return Target(**tomllib.loads(files[name].read_text(encoding="utf-8")))

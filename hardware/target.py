"""A chip's integer ranges, core limits and energy constants, as data: built in, or from a user's TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike, as_path
from neurodnn.ir.network import Network
from neurodnn.ir.neuron import FULL_DECAY, WEIGHT_UNIT
from neurodnn.ir.validate import MAX_STEPS, MAX_VOLTAGE_BITS, MAX_WEIGHT

MAX_FILE_BYTES = 1 << 16
_UNIT_BITS = WEIGHT_UNIT.bit_length() - 1


def _whole(low: int, high: int = 1 << 40, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"kinds": (int,), "range": (low, high), "is": "a whole number"})


def _picojoules() -> Any:
    return field(default=None, metadata={"kinds": (int, float), "range": (0, 10**6), "is": "a number"})


def _flag() -> Any:
    return field(metadata={"kinds": (bool,), "is": "true or false"})


def _text(default: Any = MISSING) -> Any:
    return field(default=default, metadata={"kinds": (str,), "is": "text"})


@dataclass(frozen=True)
class Target:
    """See docs/targets.md for each field's meaning. None stands for a figure that is not known, or no limit."""

    name: str = _text()
    weight_bits: int = _whole(2, MAX_WEIGHT.bit_length())
    mixed_weight_step: int = _whole(1, 2)
    min_exponent: int = _whole(-16, 0)
    max_exponent: int = _whole(0, 15)
    max_delay: int = _whole(1, MAX_STEPS)
    input_bits: int = _whole(8, 24)
    voltage_bits: int = _whole(14, MAX_VOLTAGE_BITS)
    bias_bits: int = _whole(8, 24)
    max_bias_exponent: int = _whole(0, 15)
    threshold_bits: int = _whole(1, 24)
    min_current_decay: int = _whole(0, 16)
    max_voltage_decay: int = _whole(FULL_DECAY - 16, FULL_DECAY)
    power_of_two_period: bool = _flag()
    graded_spikes: bool = _flag()

    cores_per_chip: int | None = _whole(1, default=None)
    core_neurons: int | None = _whole(1, default=None)
    core_synapse_bytes: int | None = _whole(1, default=None)
    core_input_axons: int | None = _whole(1, default=None)
    core_output_axons: int | None = _whole(1, default=None)
    max_chips: int | None = _whole(1, default=None)

    dense_synapse_pj: float | None = _picojoules()
    sparse_synapse_pj: float | None = _picojoules()
    conv_synapse_pj: float | None = _picojoules()
    neuron_update_pj: float | None = _picojoules()
    spike_pj: float | None = _picojoules()
    energy_source: str | None = _text(None)

    @property
    def max_weight(self) -> int:
        """The largest weight that fits whatever the other weights' signs."""
        return (1 << self.weight_bits) - self.mixed_weight_step

    @property
    def max_bias(self) -> int:
        """The largest bias, in units of weight, below which every whole one fits."""
        return ((1 << self.bias_bits - 1) - 1) >> max(0, _UNIT_BITS - self.max_bias_exponent)

    @property
    def max_sum(self) -> int:
        """The largest voltage, in units of weight."""
        return ((1 << self.voltage_bits - 1) - 1) // WEIGHT_UNIT

    @property
    def max_input(self) -> int:
        """The most that the clock can deliver on one step. Half of the voltage's range is left to the sums."""
        return min((1 << self.input_bits - 1) - 1, self.max_sum // 2, (1 << self.weight_bits + self.max_exponent) - 1)

    @property
    def pulse_exponent(self) -> int:
        """The exponent at which one synapse spans the clock's range."""
        return max(0, self.max_input.bit_length() - self.weight_bits)

    @property
    def pulse_step(self) -> int:
        """The resolution of a synapse at that exponent."""
        return self.mixed_weight_step << self.pulse_exponent

    @property
    def max_pulse(self) -> int:
        """The most that one such synapse delivers."""
        return self.max_input // self.pulse_step * self.pulse_step

    @property
    def max_subtraction(self) -> int:
        """The most that a neuron takes off after a spike. Narrow weights share it between several synapses."""
        return min(self.max_bias, max(self.max_weight, self.pulse_step - self.mixed_weight_step))

    def record(self) -> dict[str, Any]:
        """What a network keeps as its `own_target`, so that it does not depend on the user's file."""
        return {} if self.name in _built_in() else _given(asdict(self))

    def period(self, steps: int) -> int:
        """The shortest period of at least `steps`."""
        return 1 << (steps - 1).bit_length() if self.power_of_two_period else steps


def load_target(target: PathLike) -> Target:
    """A built-in target by its name, or a user's own by the path of its TOML file."""
    if not isinstance(target, str | os.PathLike):
        raise NeuroDNNError(f"target is {target!r}. Give the name of a target, or the path of a .toml file.")
    if (path := as_path(target)).suffix.lower() != ".toml":
        return _named(str(target))
    values = _read(path)
    if values["name"] in tuple(_built_in()):
        values["name"] += " (edited)"
    return _checked(values, str(path))


def target_of(network: Network) -> Target:
    return recorded_target(network.target, network.own_target)


def recorded_target(name: str, record: Mapping[str, Any]) -> Target:
    """The target that a saved file names or holds. It is checked like any user's, and no other file is opened."""
    return _checked(record, "the saved target") if record else _named(name)


def _built_in() -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


@cache
def _named(name: str) -> Target:
    files = _built_in()
    if name not in files:
        raise NeuroDNNError(f"There is no target {name!r}. Choose from {', '.join(sorted(files))}, or a .toml file.")
    return _checked(_read(files[name]), name)


def _read(path: Path) -> dict[str, Any]:
    """The file's values over those of its `base`."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise NeuroDNNError(f"{path} is missing, or is no target file of up to 64 kB. Check the path.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise NeuroDNNError(f"Cannot read the target {path}: {error}. Write it as TOML, in UTF-8.") from error
    base = _given(asdict(_named(str(values.pop("base"))))) if "base" in values else {}
    return base | {"name": path.stem} | values


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _checked(values: Mapping[str, Any], origin: str) -> Target:
    known = {entry.name: entry for entry in fields(Target)}
    faults = [fault for key, value in values.items() if (fault := _fault(known, key, value))]
    if missing := [key for key, entry in known.items() if entry.default is MISSING and key not in values]:
        faults.append(f'It lacks {", ".join(missing)}. Give them, or begin with base = "loihi2" to take its values.')
    if faults := faults or _conflicts(values):
        raise NeuroDNNError(f"In {origin}: {' '.join(faults)}")
    return Target(**values)


def _fault(known: dict[str, Field[Any]], key: str, value: Any) -> str | None:
    if key not in known:
        close = get_close_matches(key, ["base", *known], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from base, {', '.join(known)}."
        return f"{key!r} is not a value of a target. {hint}"
    rule = known[key].metadata
    low, high = rule.get("range", (None, None))
    if type(value) in rule["kinds"] and (low is None or low <= value <= high):
        return None
    return f"{key} is {value!r}. Give {rule['is']}{'' if low is None else f' from {low} to {high:,}'}."


def _conflicts(values: Mapping[str, Any]) -> list[str]:
    faults = []
    if values["weight_bits"] < values["mixed_weight_step"] + 1:
        faults.append("weight_bits = 2 leaves too few even weights. Set mixed_weight_step = 1, or give more bits.")
    if values["voltage_bits"] > (most := values["threshold_bits"] + _UNIT_BITS + 1):
        faults.append(f"The read-out needs a threshold that no voltage passes. Set voltage_bits to {most} or less.")
    names = [entry.name for entry in fields(Target)]
    cores = [key for key in names if key.startswith("core") or key == "max_chips"]
    energy = [key for key in names if key.endswith("_pj") or key == "energy_source"]
    for group, needed in ((cores, ["cores_per_chip", "core_neurons"]), (energy, energy)):
        given, lacking = [key for key in group if key in values], [key for key in needed if key not in values]
        if given and lacking:
            faults.append(f"{given[0]} is of no use without {', '.join(lacking)}. Give those too.")
    return faults

"""Write the folder that runs in Lava, and prove it there."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from neurodnn.converters.lava.describe import describe, population_key
from neurodnn.converters.lava.environment import lava_python
from neurodnn.converters.lava.process import run_script
from neurodnn.errors import LavaError, NeuroDNNError
from neurodnn.files import claim_folder, replacing
from neurodnn.hardware.lower import lower
from neurodnn.hardware.ranges import check_ranges
from neurodnn.hardware.target import load_target
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.ir.storage import load
from neurodnn.sim.run import run

SCRIPT, README, NETWORK, GOLDEN = "classify.py", "README.md", "network.snn", "golden.npz"
FILES = (SCRIPT, README, NETWORK, GOLDEN, "network.json", "weights.npz")


@dataclass(frozen=True)
class Verification:
    """`mismatches` counts the spike slots and the outputs that differ; `spikes` is the number expected."""

    mismatches: int
    spikes: int
    samples: int
    # The mismatches of each population that has any, in order.
    where: dict[str, int]


def write_folder(network: Network, folder: Path, x: Array) -> None:
    """All files are written in full before any takes the place of an earlier one."""
    target = load_target("loihi2")
    if network.voltage_bits != target.voltage_bits:
        raise NeuroDNNError(f'Lava cannot run a network for {network.target!r}. Convert with target="loihi2".')
    lowered = lower(network)
    check_ranges(lowered, target)
    description, arrays = describe(lowered, target)
    golden: dict[str, Any] = {"inputs": x, **_expected(network, x)}
    claim_folder(folder, FILES)
    with ExitStack() as stack:
        scratch = {name: stack.enter_context(replacing(folder / name)) for name in FILES}
        for name in (SCRIPT, README):
            shutil.copyfile(Path(__file__).with_name(name), scratch[name])
        network.save(scratch[NETWORK])
        scratch["network.json"].write_text(json.dumps(description, indent=1, default=int), encoding="utf-8")
        np.savez_compressed(scratch["weights.npz"], allow_pickle=False, **arrays)
        np.savez_compressed(scratch[GOLDEN], **golden)


def verify_folder(folder: Path, x: Array | None) -> Verification:
    """Run the folder's own script, and compare every step of every population with the unlowered network."""
    if missing := [name for name in FILES if name != README and not (folder / name).is_file()]:
        raise NeuroDNNError(f"{folder} lacks {', '.join(missing)}. Give a folder that `neurodnn export` wrote.")
    network = load(folder / NETWORK)
    if x is None:
        x = _read(folder / GOLDEN, ["inputs"])["inputs"]
    expected = _expected(network, x)
    with tempfile.TemporaryDirectory() as temporary:
        inputs, outputs = Path(temporary, "inputs.npy"), Path(temporary, "outputs.npz")
        np.save(inputs, x.swapaxes(0, 1) if network.encoder.time_axis == 0 else x)
        run_script(lava_python(), folder / SCRIPT, [str(inputs), "-o", str(outputs), "--record"])
        got = _read(outputs, list(expected))
    if any(got[key].shape != values.shape for key, values in expected.items()):
        raise LavaError(f"{folder / SCRIPT} runs another network than {folder / NETWORK}. Export it again.")
    keys = {population.name: population_key(index) for index, population in enumerate(network.populations)}
    where = {name: int(np.bitwise_count(got[key] ^ expected[key]).sum()) for name, key in keys.items()}
    wrong = ~np.isclose(got["output"], expected["output"], rtol=1e-6, atol=1e-30).reshape(len(x), -1)
    where[network.readout.population] += int((wrong | (got["voltage"] != expected["voltage"])).sum())
    spikes = sum(int(np.bitwise_count(expected[key]).sum()) for key in keys.values())
    return Verification(sum(where.values()), spikes, len(x), {name: count for name, count in where.items() if count})


def _expected(network: Network, x: Array) -> dict[str, Array]:
    """What the script must record. Outside its firing steps, a population must be silent for the rest of the period."""
    starts = [population.start for population in lower(network).populations]
    samples = []
    for sample in x:
        activity = run(network, sample[None], record=True)
        recorded = {"voltage": activity.voltage, "output": network.readout.decode(activity.voltage)}
        for index, (population, start) in enumerate(zip(network.populations, starts, strict=True)):
            packed = np.packbits(activity.trains[population.name], axis=2).swapaxes(0, 1)
            before = population.firing.start - start
            recorded[population_key(index)] = np.pad(
                packed, [(0, 0), (before, network.period - before - packed.shape[1]), (0, 0)]
            )
        samples.append(recorded)
    return {key: np.concatenate([recorded[key] for recorded in samples]) for key in samples[0]}


def _read(path: Path, keys: list[str]) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return {key: archive[key] for key in keys}
    except Exception as error:
        raise NeuroDNNError(f"Cannot read {path.name}: {error}. Export the network again.") from error

"""A lowered network in Lava's own terms: its parameter names, its axis order, and the process for each projection."""

from typing import Any

import numpy as np

from neurodnn.hardware.ranges import split_bias
from neurodnn.hardware.target import Target
from neurodnn.ir.algebra import unrolled
from neurodnn.ir.linear import Array, Conv, Dense, Sparse, grid
from neurodnn.ir.network import INPUT, Network, Projection
from neurodnn.ir.neuron import WEIGHT_UNIT

FORMAT, VERSION = "neurodnn-lava", 1
GRADED_BITS = 16
# Lava holds a convolution's sizes in 8 signed bits, and gives zeros past them.
MAX_CONV_SIZE = 127

_ENCODER = ("shape", "limit", "duration", "largest_input", "time_axis", "spiking")


def population_key(index: int) -> str:
    return f"population{index}"


def describe(lowered: Network, target: Target) -> tuple[dict[str, Any], dict[str, Array]]:
    """The contents of network.json and of weights.npz."""
    encoder, readout = lowered.encoder, lowered.readout
    arrays = {
        "encoder.low": encoder.low,
        "encoder.gain": encoder.gain,
        "readout.scale": readout.scale,
        "readout.offset": readout.offset,
        "clock": np.stack([lowered.ticks(step) for step in range(lowered.period)], 1).astype(np.int8),
    }
    populations = []
    for index, population in enumerate(lowered.populations):
        key, shape = population_key(index), grid(population.shape)
        for name, values in zip(("bias_mant", "bias_exp"), split_bias(population, target), strict=True):
            arrays[f"{key}.{name}"] = values.reshape(shape).T.astype(np.int16)
        populations.append(
            {
                "name": population.name,
                "key": key,
                "shape": shape[::-1],
                "start": population.start,
                "du": population.current_decay - 1,
                "dv": population.voltage_decay,
                "vth": population.threshold // WEIGHT_UNIT,
            }
        )
    projections = []
    for index, projection in enumerate(p for p in lowered.projections if p.synapses.weight.any()):
        key = f"projection{index}"
        options, own = _projection(lowered, projection)
        arrays |= {f"{key}.{name}": values for name, values in own.items()}
        projections.append({"source": projection.source, "target": projection.target, "key": key, **options})
    return {
        "format": FORMAT,
        "version": VERSION,
        "steps": lowered.steps,
        "period": lowered.period,
        "latency": lowered.latency,
        "last_start": max(population.start for population in lowered.populations),
        "classes": lowered.classes,
        "encoder": {name: getattr(encoder, name) for name in _ENCODER},
        "readout": {name: getattr(readout, name) for name in ("population", "shape", "activation", "axis")},
        "populations": populations,
        "projections": projections,
    }, arrays


def _projection(network: Network, projection: Projection) -> tuple[dict[str, Any], dict[str, Array]]:
    synapses = projection.synapses
    if isinstance(synapses, Conv) and _fits_conv(network, projection, synapses):
        geometry = {name: getattr(synapses, name)[::-1] for name in ("stride", "padding", "dilation")}
        # Lava's Conv convolves, where PyTorch's correlates.
        kernel = synapses.weight[:, :, ::-1, ::-1].transpose(0, 3, 2, 1)
        return {"process": "Conv", "groups": synapses.groups, **geometry}, {"weight": kernel}
    options = {"weight_exp": projection.exponent, "num_message_bits": GRADED_BITS * (projection.source == INPUT)}
    rows, columns = (
        _places(network, projection.target, synapses.shape[0]),
        _places(network, projection.source, synapses.shape[1]),
    )
    if isinstance(synapses, Dense) and projection.delay == 1:
        return {"process": "Dense", **options}, {"weight": synapses.weight[np.ix_(rows.argsort(), columns.argsort())]}
    listed = unrolled(synapses)
    matrix = Sparse(listed.weight, rows[listed.rows], columns[listed.columns], listed.shape).matrix()
    matrix.eliminate_zeros()
    arrays = {"weight": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
    return {"process": "Sparse", "delay": projection.delay, **options}, arrays


def _fits_conv(network: Network, projection: Projection, conv: Conv) -> bool:
    """Lava's Conv has no delay, ignores its exponent, and pads both sides alike."""
    grids = {population.name: grid(population.shape) for population in network.populations}
    sizes = (*conv.weight.shape[2:], *conv.stride, *conv.padding, *conv.dilation, conv.groups)
    return (
        (projection.exponent, projection.delay) == (0, 1)
        and (conv.source, conv.target) == (grids.get(projection.source), grids[projection.target])
        and conv.is_centred()
        and max(sizes) <= MAX_CONV_SIZE
    )


def _places(network: Network, name: str, size: int) -> Array:
    """Where Lava keeps each neuron. The input and the clock keep their order."""
    shape = next((grid(population.shape) for population in network.populations if population.name == name), (size,))
    return np.arange(size, dtype=np.int32).reshape(shape[::-1]).T.ravel()

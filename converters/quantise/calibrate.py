"""Calibration, layer by layer: each layer is fitted to the spikes that the quantised layers before it really send."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from neurodnn.converters.evaluate import batch_size, project, tensor
from neurodnn.converters.quantise.layer import Code
from neurodnn.converters.quantise.model import QuantisedModel
from neurodnn.converters.quantise.schedule import Schedule
from neurodnn.converters.quantise.staged import Staged
from neurodnn.converters.quantise.statistics import Statistics, fit_encoder, measure
from neurodnn.converters.quantise.streaming import Streaming
from neurodnn.hardware.target import Target
from neurodnn.ir.graph import Graph, Layer, MaxPool
from neurodnn.ir.linear import Array
from neurodnn.ir.network import INPUT
from neurodnn.progress import track

# Synthetic inputs that only widen the ranges, as a guard against data unlike the calibration set.
STRANGERS = 16
PRE = POST = 1


SCHEDULES: dict[str, Callable[[Graph, int, Target], Schedule]] = {"staged": Staged, "streaming": Streaming}


class Calibrator:
    """Measures the float graph once, and then calibrates it for any number of steps."""

    def __init__(self, graph: Graph, x: Array, schedule: str, target: Target) -> None:
        self._graph, self._x, self._schedule, self._target = graph, x, schedule, target
        self._encoder, self._statistics = fit_encoder(graph, x), measure(graph, x)

    def calibrated(self, steps: int, weight_bits: int | None = None) -> QuantisedModel:
        schedule = SCHEDULES[self._schedule](self._graph, steps, self._target)
        model = QuantisedModel(self._graph, self._encoder, schedule, self._target, weight_bits)
        calibrate(model, self._x, self._statistics)
        return model


@torch.no_grad()
def calibrate(model: QuantisedModel, x: Array, statistics: dict[str, Statistics]) -> None:
    """Set every layer's step, range, exponents and bias. `statistics` are the float graph's on `x`."""
    schedule, encoder = model.schedule, model.eval().encoder
    extremes = [
        np.repeat(end, encoder.size // len(end)).reshape(1, *encoder.shape) for end in (encoder.low, encoder.high)
    ]
    strangers = np.concatenate([encoder.synthesise(STRANGERS, seed=0), *extremes])
    size = max(1, batch_size(model.graph) // schedule.frames)
    real = -(-len(x) // size)
    # Activity is held a batch at a time, as 16-bit integers, with the strangers' batches last.
    values = {INPUT: [model.encode(part).short() for data in (x, strangers) for part in tensor(data).split(size)]}
    codes = {INPUT: model.input_code()}
    held = torch.uint8 if schedule.steps < 256 * schedule.frames else torch.int16
    for node in track(model.graph.nodes, f"Calibrating for {schedule.steps} steps"):
        batches = list(zip(*(values[source] for source in node.sources), strict=True))
        if isinstance(node, MaxPool):
            values[node.name] = [schedule.pool(node, part.float()).to(held) for (part,) in batches]
            codes[node.name] = codes[node.source]
        else:
            _fit_range(model, node, codes, batches, statistics[node.name])
            _match_mean(model, node, codes, batches[:real], statistics[node.name])
            integers = model.integers(node, codes)
            codes[node.name] = integers.code
            if node.kind != "linear":
                sums = (model.receive(node, integers, [part.float() for part in batch]) for batch in batches)
                values[node.name] = [schedule.fire(part, integers).to(held) for part in sums]
        for name in model.finished[node.name]:
            del values[name]


def _fit_range(
    model: QuantisedModel, node: Layer, codes: dict[str, Code], batches: list[tuple[Tensor, ...]], floats: Statistics
) -> None:
    layer = model.layers[node.name]
    layer.log_step.copy_(floats.best_step(model.schedule.steps).log())
    if node.kind == "relay":
        layer.offset.copy_(floats.low)
    weights = [term.per_spike(codes[term.source]) for term in layer.terms]

    def send(term: int, counts: Tensor) -> Tensor:
        return project(node.terms[term].map, weights[term], counts, node.shape)

    for batch in batches:
        for sums in model.schedule.running_sums(node, [part.float() for part in batch], send):
            torch.maximum(layer.peak, sums.amax(0).amax((1, 2)), out=layer.peak)
            torch.maximum(layer.trough, -sums.amin(0).amin((1, 2)), out=layer.trough)
    # A channel that calibration hardly excited gets the range that a typical channel has for its weights.
    strength = sum(term.by_channel(weight**2, "sum") for term, weight in zip(layer.terms, weights, strict=True)) ** 0.5
    for bound in (layer.peak, layer.trough):
        bound.clamp_(min=(bound / strength).nanmedian().nan_to_num(0, 0) * strength)
    sources, _, _, room = model.scaling(node, codes)
    layer.choose_exponents(sources, room)


def _match_mean(
    model: QuantisedModel, node: Layer, codes: dict[str, Code], batches: list[tuple[Tensor, ...]], floats: Statistics
) -> None:
    """Shift each channel's bias until its mean is the float channel's."""
    layer, frames = model.layers[node.name], model.schedule.frames
    samples = sum(batch[0].shape[1] for batch in batches)
    integers = model.integers(node, codes)
    means = [
        sum(part.sum(1, keepdim=True, dtype=torch.float32) for part in parts) / samples
        for parts in zip(*batches, strict=True)
    ]
    sums = model.receive(node, integers, means)
    if node.kind == "linear":
        layer.bias += floats.mean_sum - model.read(sums, integers).mean((0, 2, 3))
        return
    if PRE:
        layer.bias += (
            floats.mean_sum - layer.offset - (sums.mean(0) * frames + integers.bias).mean((0, 2, 3)) / integers.scale
        )
    for _ in range(POST):
        integers = model.integers(node, codes)
        total = active = 0
        for batch in batches:
            counts = model.schedule.fire(model.receive(node, integers, [part.float() for part in batch]), integers).sum(
                0
            )
            total += counts.sum(0).mean((1, 2)) / samples
            active += counts.clamp_(max=1).sum(0).mean((1, 2)) / samples
        shift = (floats.mean_value - layer.offset - total * integers.code.step) / active.clamp(min=0.05)
        layer.bias += shift.clamp(-integers.code.step, integers.code.step)

"""The streaming schedule: all populations run at once, with reset by subtraction."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurodnn.converters.evaluate import project, tensor
from neurodnn.converters.quantise.layer import Integers, QuantisedLayer, as_integers, rounded
from neurodnn.converters.quantise.max_tree import max_tree
from neurodnn.converters.quantise.schedule import HEADROOM, Parts, sum_to
from neurodnn.hardware.target import Target
from neurodnn.ir.graph import Graph, Layer, MaxPool
from neurodnn.ir.linear import Array, Shape
from neurodnn.ir.network import INPUT, Population, Projection
from neurodnn.ir.neuron import WEIGHT_UNIT


class Streaming:
    name = "streaming"

    def __init__(self, graph: Graph, steps: int, target: Target) -> None:
        self.steps = self.frames = steps
        # Uneven timing adds noise beyond rounding, which lower ceilings pay for.
        self.levels, self.settling = max(1, steps / 3), 0
        # One idle step keeps a sample's last subtraction out of the next sample.
        self.period, self._target = target.period(steps + 1), target
        self._trees = {node.name: max_tree(node) for node in graph.nodes if isinstance(node, MaxPool)}
        self._starts = {INPUT: 0}
        for node in graph.nodes:
            for part in self._trees.get(node.name, [node]):
                self._starts[part.name] = 1 + max(self._starts[source] for source in part.sources)

    def running_sums(
        self, layer: Layer, sources: list[Tensor], send: Callable[[int, Tensor], Tensor]
    ) -> Iterator[Tensor]:
        parts = [send(term, spikes.sum(0) * (self.frames / len(spikes))) for term, spikes in enumerate(sources)]
        yield sum(parts[1:], parts[0])

    def room(self, layer: QuantisedLayer, step: Tensor, bias: Tensor) -> Tensor:
        target, peak, trough = self._target, HEADROOM * layer.peak, HEADROOM * layer.trough
        if layer.layer.kind == "linear":
            return target.max_sum / torch.maximum(peak, trough).clamp(min=1e-20)
        depth = target.max_pulse / (target.max_sum - target.max_pulse)
        needs = [
            peak + bias.amax((1, 2)) - step * self.steps,  # the drop must outweigh what a saturated neuron has left
            (trough - bias.amin((1, 2))) * depth,  # the lowest current must not wrap after the drop
            bias.abs().amax((1, 2)) / self.steps,  # the drive
            step * target.max_pulse / target.max_weight,  # the subtraction
        ]
        return (target.max_pulse - 2 * target.pulse_step) / torch.stack(needs).amax(0)

    def fire(self, sums: Tensor, integers: Integers) -> Tensor:
        theta = integers.theta[:, None, None].to(sums.dtype)
        spikes: Tensor = _fire(
            sums + self._drive(integers).to(sums.dtype), theta, _threshold(theta.detach()), self.steps
        )
        return spikes

    def pool(self, node: MaxPool, activity: Tensor) -> Tensor:
        spikes, one = {node.source: activity}, activity.new_ones(1, 1, 1)
        for part in self._trees[node.name]:
            sums = [
                project(term.map, tensor(term.map.weight).to(one), spikes[term.source].flatten(0, 1), part.shape)
                for term in part.terms
            ]
            spikes[part.name] = _fire(sum(sums[1:], sums[0]).unflatten(0, (self.steps, -1)), one, one / 2, self.steps)
        return spikes[node.name]

    def build_layer(self, layer: QuantisedLayer, integers: Integers) -> Parts:
        name, shape = layer.layer.name, layer.layer.shape
        if layer.layer.kind == "linear":
            stop = self._starts[name] + self.steps
            duration = self.steps - self.settling
            population = Population(name, shape, stop - duration, duration, window=(stop, stop))
        else:
            population = self._subtracting(name, shape, as_integers(integers.theta))
            population = replace(population, drive=as_integers(self._drive(integers)))
        return [population], [
            Projection(term.source, name, term.holding(weight), exponent, self._delay(term.source, name))
            for term, weight, exponent in zip(layer.terms, integers.weights, integers.exponents, strict=True)
        ]

    def build_pool(self, node: MaxPool) -> Parts:
        # A spike weighs little enough for a whole sample's inhibition to stay in range, and outweighs the leak.
        grain = self._target.mixed_weight_step
        unit = grain * max(1, min(self._target.max_weight, self._target.max_pulse // (2 * self.steps)) // grain)
        tree = self._trees[node.name]
        return [self._subtracting(part.name, part.shape, np.array([unit])) for part in tree], [
            Projection(
                term.source,
                part.name,
                replace(term.map, weight=(term.map.weight * unit).astype(np.int16)),
                delay=self._delay(term.source, part.name),
            )
            for part in tree
            for term in part.terms
        ]

    def _drive(self, integers: Integers) -> Tensor:
        return rounded(integers.bias / self.steps)

    def _delay(self, source: str, target: str) -> int:
        """Every path brings its frame `t` on the same step."""
        return self._starts[target] - self._starts[source]

    def _subtracting(self, name: str, shape: Shape, theta: Array) -> Population:
        """The current is the membrane. The voltage only copies it, and its bias sets each channel's threshold."""
        return Population(
            name,
            shape,
            self._starts[name],
            self.steps,
            bias=-WEIGHT_UNIT * (_threshold(theta) - 0.5).astype(np.int64),
            current_decay=self._target.min_current_decay,
            voltage_decay=self._target.max_voltage_decay,
            subtract=theta,
        )


def _threshold(theta: Any) -> Any:
    """Firing at half of theta would round a count to nearest. A little higher, passing noise fires fewer spikes.

    It lies halfway between integers, which allows no ties.
    """
    return (theta * 5 + 7) // 8 - 0.5


class _Fire(torch.autograd.Function):
    """Integrate-and-fire with subtraction over `[frames or 1, N, ...]`, without the chip's slight leak.

    The backward pass takes a spike's slope as a triangle, one theta to each side of the threshold.
    """

    @staticmethod
    def forward(ctx: Any, sums: Tensor, theta: Tensor, threshold: Tensor, steps: int) -> Tensor:
        excess = _frames_like(sums, steps)
        spikes, membrane = torch.empty_like(excess), -threshold
        for step, received in enumerate(sums.expand_as(excess)):
            torch.gt(torch.add(membrane, received, out=excess[step]), 0, out=spikes[step])
            membrane = torch.addcmul(excess[step], spikes[step], theta, value=-1)
        ctx.save_for_backward(excess, theta, sums)
        return spikes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        excess, theta, sums = ctx.saved_tensors
        slope = excess.abs().div_(theta).neg_().add_(1).clamp_(min=0)
        by_sum, later = torch.empty_like(excess), excess.new_zeros(())
        for step in reversed(range(len(excess))):
            later = torch.lerp(later, grad[step], slope[step], out=by_sum[step])
        by_sum = (by_sum.sum(0, keepdim=True) if len(sums) == 1 else by_sum).div_(theta)
        # Scaling the sums and theta together changes no spike.
        return by_sum, -sum_to(by_sum * sums, theta.shape) / theta, None, None


_fire: Callable[..., Tensor] = _Fire.apply


def _frames_like(sums: Tensor, frames: int) -> Tensor:
    """Empty `[frames, N, C, H, W]`, channels last in memory."""
    _, samples, channels, height, width = sums.shape
    return sums.new_empty(frames, samples, height, width, channels).permute(0, 1, 4, 2, 3)

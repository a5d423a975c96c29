"""What a schedule decides. Activity is `[time, N, channels, height, width]`, whose sum over time is the spike count."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from neurodnn.converters.quantise.layer import Integers, QuantisedLayer
from neurodnn.ir.graph import Layer, MaxPool
from neurodnn.ir.network import Population, Projection

# Room is left for sums this many times the largest seen in calibration.
HEADROOM = 2.0

Parts = tuple[list[Population], list[Projection]]


class Schedule(Protocol):
    name: str
    steps: int
    period: int
    # The length of activity's time axis, and the number of steps on which the input is sent.
    frames: int
    # The number of levels that ceilings are chosen for.
    levels: float
    # The frames that the read-out skips.
    settling: int

    def running_sums(
        self, layer: Layer, sources: list[Tensor], send: Callable[[int, Tensor], Tensor]
    ) -> Iterator[Tensor]:
        """The layer's sum so far, at the moments that decide its range. `send(term, counts)` projects one term."""

    def room(self, layer: QuantisedLayer, step: Tensor, bias: Tensor) -> Tensor:
        """The largest scale, by channel, at which the lowered population stays in range."""

    def fire(self, sums: Tensor, integers: Integers) -> Tensor:
        """A population's activity for the integer sums that it receives."""

    def pool(self, node: MaxPool, activity: Tensor) -> Tensor: ...

    def build_layer(self, layer: QuantisedLayer, integers: Integers) -> Parts: ...

    def build_pool(self, node: MaxPool) -> Parts: ...


def sum_to(activity: Tensor, shape: torch.Size) -> Tensor:
    """Sum over time and samples, and over pixels too if `shape` has one value a channel."""
    if shape[1:] != (1, 1):
        return activity.sum((0, 1), dtype=torch.float32)
    # torch sums channels-last memory many times faster as long rows than over several axes.
    rows = activity.flatten(0, 1).permute(0, 2, 3, 1)
    return rows.reshape(len(rows), -1).sum(0).reshape(-1, shape[0]).sum(0, dtype=torch.float32).reshape(shape)

"""Input normalisation as a module in front of the model, so that it is stored with it and folded at conversion."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from neurodnn.data.sources import batches
from neurodnn.data.split import Split


class Standardise(nn.Module):
    """`(x - mean) / std`, by channel; for flat samples, by feature."""

    mean: Tensor
    std: Tensor

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        shape = input_shape[0], *[1] * (len(input_shape) - 1)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def behind(standardise: Standardise, model: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(standardise=standardise, model=model))


def measure(split: Split) -> Standardise:
    """The module that gives `split` zero mean and unit variance. Constant channels keep their scale."""
    first = split.read(np.arange(1)).x
    # Sums are taken about one sample's values, so that a large offset costs no precision.
    centre = first.reshape(first.shape[1], -1)[:, :1].astype(np.float64)
    sums, squares = np.zeros((2, len(centre)))
    for x, _ in batches(split):
        values = x.swapaxes(0, 1).reshape(len(centre), -1) - centre
        sums, squares = sums + values.sum(1), squares + np.square(values).sum(1)
    count = len(split) * first[0, 0].size
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    standardise = Standardise(first.shape[1:])
    standardise.mean.view(-1).copy_(torch.from_numpy(centre[:, 0] + sums / count))
    standardise.std.view(-1).copy_(torch.from_numpy(np.where(std > 0, std, 1)))
    return standardise

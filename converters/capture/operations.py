"""The table of ATen operations that capture understands, and what their handlers are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from neurodnn.converters.capture.builder import Builder, Obstacle, Value
from neurodnn.ir.linear import Array, Shape

# Models are traced on this many samples. With one, torch would confuse the batch with any axis of length 1.
BATCH = 2


@dataclass(frozen=True)
class Call:
    """One operation. `arguments` follow its ATen schema, defaults included; `shape` is one sample's result."""

    graph: Builder
    operator: Any
    arguments: dict[str, Any]
    shape: Shape

    def __getitem__(self, position: int) -> Any:
        return list(self.arguments.values())[position]

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    def invoke(self, arguments: Any) -> Any:
        """The real operation, on other arguments."""
        named = {a.name: arguments[a.name] for a in self.operator._schema.arguments if a.kwarg_only}
        return self.operator(*(value for name, value in arguments.items() if name not in named), **named)

    def run(self, first: torch.Tensor) -> Any:
        return self.invoke(self.arguments | {next(iter(self.arguments)): first})

    def axes(self, dims: Any) -> list[int]:
        """Dimensions of the first argument as axes of one sample."""
        rank = len(self[0].shape) + 1
        axes = sorted(int(dim) % rank - 1 for dim in np.ravel(dims if dims not in (None, []) else range(rank)))
        if axes[0] < 0:
            raise Obstacle("mixes the samples of a batch, but a chip sees one at a time. Leave the batch axis alone.")
        return axes


Handler = Callable[[Call], Any]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def constant(value: Any) -> Array:
    """A weight or other operand that must not depend on the input."""
    if not isinstance(value, torch.Tensor | int | float):
        raise Obstacle("multiplies two activations, which synapses cannot do. Replace the product with a sum.")
    array = value.detach().double().numpy() if isinstance(value, torch.Tensor) else np.asarray(value, np.float64)
    if np.isnan(array).any() or (isinstance(value, torch.Tensor) and np.isinf(array).any()):
        raise Obstacle("has NaN or infinite weights. Convert a checkpoint from before training diverged.")
    return array


def per_sample(value: Any, like: Value) -> Array:
    """A constant that broadcasts against a batch, without its batch axis."""
    array = constant(value)
    if array.ndim <= len(like.shape):
        return array
    if array.ndim > len(like.shape) + 1 or np.ptp(array, axis=0).any():
        raise Obstacle("treats the samples of a batch differently. Use a constant without a batch axis.")
    return np.asarray(array[0])

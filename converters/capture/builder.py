"""Builds a Graph from operations on traced values."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from neurodnn.ir.algebra import shared
from neurodnn.ir.graph import Layer, MaxPool, Node, Term
from neurodnn.ir.linear import Array, Conv, Linear, Shape, Sparse, diagonal, grid
from neurodnn.ir.network import CLOCK, INPUT

OUTPUT = "output"


class Obstacle(Exception):
    """Why the operation at hand cannot be converted, worded to follow its name."""


@dataclass(frozen=True, eq=False)
class Value:
    """One sample's part of a tensor that depends on the input.

    It holds the node's values, rearranged by `order` if there is one. Permutations stay pending, so that
    channels-last models, which permute back and forth around each convolution, end up with none.
    """

    node: str
    shape: Shape
    order: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Builder:
    """Set `label` and `origin` before each operation: its nodes are named and reported by them."""

    def __init__(self, input_shape: Shape) -> None:
        self.nodes: dict[str, Node] = {}
        self.label = self.origin = ""
        self._input_shape = input_shape

    def linear(self, terms: list[tuple[Value, Linear]], shape: Shape, bias: Any = 0.0) -> Value:
        """The sum of each map on its value, plus a bias that broadcasts to `shape`."""
        settled = tuple(Term(self.settled(value), linear) for value, linear in terms)
        flat = np.broadcast_to(np.asarray(bias, np.float64), shape).ravel()
        return self._add(Layer(self._name("linear"), self.origin, shape or (1,), settled, flat), shape)

    def sparse(self, value: Value, matrix: Sparse, shape: Shape) -> tuple[Value, Linear]:
        """A term for `linear`, with shared weights if it has a convolution's pattern."""
        return value, shared(matrix, grid(value.shape), grid(shape))

    def combine(self, parts: list[tuple[Value, Any]], shift: Any = 0.0) -> Value:
        """The sum of `value * factor` over values of one shape, plus `shift`. Constants broadcast."""
        like = parts[0][0]
        if any(not np.array_equal(value.order, like.order) for value, _ in parts):  # type: ignore[arg-type]
            return self.combine([(Value(self.settled(v), v.shape), factor) for v, factor in parts], shift)
        shape = like.shape if like.order is None else self._shape(like.node)

        def stored(constant: Any) -> Array:
            flat = np.broadcast_to(np.asarray(constant, np.float64), like.shape).ravel()
            return (flat if like.order is None else flat[np.argsort(like.order)]).reshape(shape)

        terms = [(Value(value.node, shape), self._scaling(stored(factor), value.node)) for value, factor in parts]
        return replace(like, node=self.linear(terms, shape, stored(shift)).node)

    def rectify(self, value: Value, ceiling: float = math.inf) -> Value:
        """Clip to [0, ceiling]."""
        node, shape = self.nodes.get(value.node), self._shape(value.node)
        if isinstance(node, Layer) and node.kind == "relu":
            if node.ceiling <= ceiling:
                return value
            layer = replace(node, name=self._name(), ceiling=ceiling)
        else:
            terms = (Term(value.node, diagonal(1.0, grid(shape))),)
            layer = Layer(self._name(), self.origin, shape, terms, np.zeros(value.size), "relu", ceiling)
        return replace(value, node=self._add(layer, shape).node)

    def is_rectified(self, value: Value) -> bool:
        node = self.nodes.get(value.node)
        return isinstance(node, Layer) and node.kind == "relu"

    def max_pool(self, value: Value, window: Conv, shape: Shape) -> Value:
        stored = shape if grid(shape) == window.target else window.target
        return self._add(MaxPool(self._name(), self.origin, stored, self.settled(value), window), shape)

    def stored(self, value: Value) -> Value:
        """The value's node, without the pending permutation."""
        return Value(value.node, self._shape(value.node))

    def settled(self, value: Value) -> str:
        """A node that holds the value in its own order."""
        if value.order is None:
            return value.node
        matrix = Sparse(np.ones(value.size), np.arange(value.size), value.order, (value.size, value.size))
        return self.linear([(Value(value.node, value.shape), matrix)], value.shape).node

    def _scaling(self, factors: Array, source: str) -> Linear:
        for shape in (grid(factors.shape), grid(self._shape(source))):
            channels = factors.reshape(shape[0], -1)
            if not np.ptp(channels, axis=1).any():
                return diagonal(channels[:, 0], shape)
        index = np.arange(factors.size)
        return Sparse(factors.ravel(), index, index, (factors.size, factors.size))

    def _shape(self, name: str) -> Shape:
        return self._input_shape if name == INPUT else self.nodes[name].shape

    def _add(self, node: Node, shape: Shape) -> Value:
        self.nodes[node.name] = node
        return Value(node.name, shape)

    def _name(self, suffix: str = "") -> str:
        """Linear layers fold away, so they leave the plain label to the population."""
        stem = f"{self.label}:{suffix}" if suffix else self.label
        names = (stem if count == 1 else f"{stem}:{count}" for count in range(1, len(self.nodes) + 3))
        return next(name for name in names if name not in self.nodes and name not in (INPUT, CLOCK, OUTPUT))

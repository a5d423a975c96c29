"""Elementwise operations: constant scales and shifts, sums, and everything that is a ReLU in disguise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurodnn.converters.capture.builder import Builder, Obstacle, Value
from neurodnn.converters.capture.operations import Call, constant, handles, per_sample
from neurodnn.ir.algebra import uniform_factor
from neurodnn.ir.coding import Activation
from neurodnn.ir.graph import Layer
from neurodnn.ir.linear import Sparse


@dataclass(frozen=True)
class Sign:
    """Whether `of` is positive (or negative). It converts only where it selects between multiples of `of`."""

    of: Value
    positive: bool


@dataclass(frozen=True)
class Head:
    """A softmax or sigmoid. It converts only as the model's last operation, which the host applies."""

    of: Value
    activation: Activation
    axis: int
    origin: str


@handles("clone", "alias", "detach", "contiguous", "lift_fresh_copy", "_to_copy", "to", "type_as", "positive")
def identity(call: Call) -> Any:
    dtype = call.arguments.get("dtype")
    if dtype is not None and not dtype.is_floating_point:
        raise Obstacle(f"casts activations to {dtype}. Keep them in floating point.")
    return call[0]


@handles("dropout", "native_dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(call: Call) -> Any:
    if call[1] and call[2]:
        raise Obstacle("drops activations even in eval mode. Pass training=self.training.")
    return call[0]


@handles("copy")
def copy(call: Call) -> Value:
    return _sum(call, [(call[1], 1)])


@handles("add", "sub", "rsub")
def add(call: Call) -> Value:
    alpha = call.arguments["alpha"]
    factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[call.name]
    return _sum(call, list(zip((call[0], call[1]), factors, strict=True)))


@handles("neg")
def negate(call: Call) -> Value:
    return _sum(call, [(call[0], -1)])


@handles("mul")
def multiply(call: Call) -> Value:
    x, other = (call[0], call[1]) if isinstance(call[0], Value) else (call[1], call[0])
    if isinstance(other, Sign):
        return _select(call.graph, other, x, 0)
    if not isinstance(x, Value):
        raise Obstacle("multiplies two activations, which synapses cannot do. Replace the product with a sum.")
    return _sum(call, [(x, per_sample(other, x))])


@handles("div", "true_divide")
def divide(call: Call) -> Value:
    if isinstance(call[1], Value) or call.arguments.get("rounding_mode") or not constant(call[1]).all():
        raise Obstacle("is not a division by a non-zero constant. Remove it, or do it before or after the model.")
    return _sum(call, [(call[0], 1 / per_sample(call[1], call[0]))])


@handles("relu")
def relu(call: Call) -> Value:
    return call.graph.rectify(call[0])


@handles("relu6")
def relu6(call: Call) -> Value:
    return call.graph.rectify(call[0], 6.0)


@handles("hardtanh", "clamp", "clip")
def clamp(call: Call) -> Value:
    return _clamp(call, call[1], call[2])


@handles("clamp_min")
def clamp_min(call: Call) -> Value:
    return _clamp(call, call[1], None)


@handles("clamp_max")
def clamp_max(call: Call) -> Value:
    return _clamp(call, None, call[1])


@handles("threshold")
def threshold(call: Call) -> Value:
    if call[1] != call[2]:
        raise Obstacle("jumps at its threshold, which a spike count cannot. Retrain it as a ReLU.")
    return _clamp(call, call[1], None)


@handles("maximum", "minimum", "fmax", "fmin")
def extreme(call: Call) -> Value:
    a, b = (call[0], call[1]) if isinstance(call[0], Value) else (call[1], call[0])
    sign = 1 if "max" in call.name else -1
    if not isinstance(b, Value) and np.ptp(constant(b)) == 0:
        return _clamp(call, *(b, None)[::sign], x=a)
    if isinstance(b, Value):
        for x, scaled in ((a, b), (b, a)):
            if (factor := _factor(call.graph, scaled, x)) is not None:
                return _kinked(call.graph, x, *(max(1, factor), min(1, factor))[::sign])
    excess = call.graph.rectify(_sum(call, [(a, sign), (b, -sign)]))
    return _sum(call, [(b, 1), (excess, sign)])


@handles("leaky_relu")
def leaky_relu(call: Call) -> Value:
    return _kinked(call.graph, call[0], 1, call[1])


@handles("prelu", "_prelu_kernel")
def prelu(call: Call) -> Value:
    return _kinked(call.graph, call[0], 1, constant(call[1]).reshape(-1, *[1] * (len(call.shape) - 1)))


@handles("rrelu", "rrelu_with_noise", "rrelu_with_noise_functional")
def rrelu(call: Call) -> Value:
    return _kinked(call.graph, call[0], 1, (call.arguments["lower"] + call.arguments["upper"]) / 2)


@handles("abs")
def absolute(call: Call) -> Value:
    return _kinked(call.graph, call[0], 1, -1)


@handles("gt", "ge", "lt", "le")
def compare(call: Call) -> Sign:
    if isinstance(call[1], Value) or constant(call[1]).any():
        raise Obstacle("compares activations, which has no spiking form. Use ReLU.")
    return Sign(call[0], call.name.startswith("g"))


@handles("where")
def where(call: Call) -> Value:
    return _select(call.graph, call[0], call[1], call[2])


@handles("masked_fill")
def masked_fill(call: Call) -> Value:
    return _select(call.graph, call[1], call[2], call[0])


@handles("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(call: Call) -> Head:
    (axis,) = call.axes(call[1])
    return Head(call[0], "log_softmax" if "log" in call.name else "softmax", axis + 1, call.graph.origin)


@handles("sigmoid")
def sigmoid(call: Call) -> Head:
    return Head(call[0], "sigmoid", 1, call.graph.origin)


def _sum(call: Call, parts: list[tuple[Any, Any]]) -> Value:
    """The sum of `operand * factor`, over activations and constants that broadcast to the result."""
    values = [(_broadcast(call, operand), factor) for operand, factor in parts if isinstance(operand, Value)]
    shift = sum(per_sample(c, values[0][0]) * factor for c, factor in parts if not isinstance(c, Value))
    return call.graph.combine(values, shift)


def _broadcast(call: Call, x: Value) -> Value:
    if x.shape == call.shape:
        return x
    if len(x.shape) != len(call.shape):
        raise Obstacle("broadcasts across the samples of a batch. Keep the batch axis first.")
    columns = np.broadcast_to(np.arange(x.size).reshape(x.shape), call.shape).ravel()
    matrix = Sparse(np.ones(len(columns)), np.arange(len(columns)), columns, (len(columns), x.size))
    return call.graph.linear([call.graph.sparse(x, matrix, call.shape)], call.shape)


def _clamp(call: Call, low: Any, high: Any, x: Value | None = None) -> Value:
    graph, x = call.graph, x or call[0]
    bounds = [np.unique(constant(default if b is None else b)) for b, default in ((low, -math.inf), (high, math.inf))]
    if any(len(bound) > 1 for bound in bounds) or bounds[0] >= bounds[1]:
        raise Obstacle("does not clip to one range. Use a single lower and upper bound.")
    low, high = (float(bound[0]) for bound in bounds)
    if low == 0 or (low < 0 < high and graph.is_rectified(x)):
        return graph.rectify(x, high)
    if low > -math.inf:
        return graph.combine([(graph.rectify(graph.combine([(x, 1)], -low), high - low), 1)], low)
    return x if high == math.inf else graph.combine([(graph.rectify(graph.combine([(x, -1)], high)), -1)], high)


def _kinked(graph: Builder, x: Value, above: Any, below: Any) -> Value:
    """`x * above` where `x` is positive and `x * below` elsewhere: a population for each side that has a slope."""
    parts = [(graph.rectify(x), above)] if np.any(above) or not np.any(below) else []
    if np.any(below):
        parts.append((graph.rectify(graph.combine([(x, -1)])), -below))
    return graph.combine(parts)


def _select(graph: Builder, sign: Any, chosen: Any, otherwise: Any) -> Value:
    slopes = [_factor(graph, side, sign.of) if isinstance(sign, Sign) else None for side in (chosen, otherwise)]
    if None in slopes:
        raise Obstacle("gates one activation by another, which synapses cannot do. Use ReLU.")
    return _kinked(graph, sign.of, *slopes[:: 1 if sign.positive else -1])


def _factor(graph: Builder, value: Any, x: Value) -> float | None:
    """`k`, if `value` is plainly `k * x`."""
    if not isinstance(value, Value):
        return None if constant(value).any() else 0.0
    if value.shape != x.shape or not np.array_equal(value.order, x.order):  # type: ignore[arg-type]
        return None
    node = graph.nodes.get(value.node)
    if isinstance(node, Layer) and (node.kind, node.sources) == ("linear", (x.node,)) and not node.bias.any():
        return uniform_factor(node.terms[0].map)
    return 1.0 if value.node == x.node else None

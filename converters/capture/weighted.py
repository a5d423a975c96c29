"""Operations with weights: dense layers, convolutions and batch norm."""

from typing import Any

import numpy as np
from scipy import sparse

from neurodnn.converters.capture.builder import Obstacle, Value
from neurodnn.converters.capture.operations import Call, constant, handles, per_sample
from neurodnn.ir.algebra import unrolled
from neurodnn.ir.linear import Array, Conv, Dense, Linear, Pair, Sparse, grid


@handles("linear")
def linear(call: Call) -> Value:
    return _last_axis(call, call[0], constant(call[1]), 0.0 if call[2] is None else constant(call[2]))


@handles("mm", "matmul")
def matmul(call: Call) -> Value:
    return _last_axis(call, call[0], constant(call[1]).T, 0.0)


@handles("addmm")
def addmm(call: Call) -> Value:
    weight = constant(call[2]).T * call.arguments["alpha"]
    return _last_axis(call, call[1], weight, per_sample(call[0], call[1]) * call.arguments["beta"])


@handles("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "convolution")
def convolution(call: Call) -> Value:
    x, weight, options = call[0], constant(call[1]), call.arguments
    if weight.ndim > 4 or len(x.shape) != weight.ndim - 1:
        raise Obstacle("is not a 1-D or 2-D convolution over [N, C, ...]. Give the data a channel axis.")
    rank = weight.ndim - 2
    weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1])
    stride, dilation = pair(options["stride"], rank, 1), pair(options["dilation"], rank, 1)
    if isinstance(options["padding"], str):
        same = options["padding"] == "same"
        padding = same * dilation[0] * (weight.shape[2] - 1) // 2, same * dilation[1] * (weight.shape[3] - 1) // 2
    else:
        padding = pair(options["padding"], rank, 0)
    synapses: Linear
    if "transpose" in call.name or options.get("transposed"):
        forward = unrolled(Conv(weight, grid(call.shape), grid(x.shape), stride, padding, dilation))
        synapses = Sparse(forward.weight, forward.columns, forward.rows, forward.shape[::-1])
    else:
        synapses = Conv(weight, grid(x.shape), grid(call.shape), stride, padding, dilation)
    bias = 0.0 if call[2] is None else constant(call[2]).reshape(-1, *[1] * rank)
    return call.graph.linear([(x, synapses)], call.shape, bias)


@handles("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training", "_native_batch_norm_legit")
def batch_norm(call: Call) -> Value:
    options = call.arguments
    if options.get("training") or options.get("running_mean") is None:
        raise Obstacle("normalises by each batch's own statistics. Train it with track_running_stats=True.")

    def channels(name: str, default: float = 0.0) -> Array:
        return constant(default if options[name] is None else options[name]).reshape(-1, *[1] * (len(call.shape) - 1))

    factor = channels("weight", 1.0) / np.sqrt(channels("running_var") + options["eps"])
    return call.graph.combine([(call[0], factor)], channels("bias") - channels("running_mean") * factor)


def pair(sizes: Any, rank: int, neutral: int) -> Pair:
    """An ATen size argument as (height, width). One-dimensional operations have height 1."""
    *height, width = map(int, np.broadcast_to(sizes, rank))
    return height[0] if height else neutral, width


def _last_axis(call: Call, x: Value, weight: Array, bias: Any) -> Value:
    if weight.ndim > 2:
        raise Obstacle("multiplies by a stack of matrices. Use nn.Linear or a convolution.")
    weight = np.atleast_2d(weight)
    rows = x.size // weight.shape[1]
    if rows == 1:
        return call.graph.linear([(x, Dense(weight))], call.shape, bias)
    return call.graph.linear([(x, Sparse.of(sparse.kron(sparse.eye_array(rows), weight)))], call.shape, bias)

"""Operations that move, pool or resample values. Their matrices are read off by running them on probe tensors."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.fx.node import map_aggregate

from neurodnn.converters.capture.builder import Obstacle, Value
from neurodnn.converters.capture.elementwise import extreme
from neurodnn.converters.capture.operations import BATCH, Call, handles
from neurodnn.converters.capture.weighted import pair
from neurodnn.ir.algebra import shared
from neurodnn.ir.linear import Array, Conv, Sparse, grid

MIXES_SAMPLES = "mixes the samples of a batch, but a chip sees one at a time. Keep the batch axis first."


@handles(
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat", "tile"),
    *("permute", "transpose", "swapaxes", "movedim", "t", "flip", "roll", "repeat_interleave"),
    *("slice", "select", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind"),
    *("cat", "concat", "concatenate", "stack", "hstack", "slice_scatter", "select_scatter"),
    *("pad", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"),
)
def rearrange(call: Call) -> Any:
    """Any operation whose results are copies of its inputs, or constants. Numbering the inputs shows which."""
    values: list[Value] = []
    map_aggregate(call.arguments, lambda item: values.append(item) if isinstance(item, Value) else None)
    firsts = np.cumsum([0, *(value.size for value in values)])

    def run(sign: int) -> Any:
        numbers = (torch.arange(BATCH * firsts[-1], dtype=torch.float64).reshape(BATCH, -1) + 1) * sign
        parts = iter(numbers.split([value.size for value in values], 1))

        def probe(item: Any) -> Any:
            return next(parts).reshape(BATCH, *item.shape).contiguous() if isinstance(item, Value) else item

        return call.invoke(map_aggregate(call.arguments, probe))

    def result(numbered: torch.Tensor, negated: torch.Tensor) -> Value:
        shape = tuple(numbered.shape[1:])
        if numbered.shape[:1] != (BATCH,):
            raise Obstacle(MIXES_SAMPLES)
        numbers, copied = numbered.reshape(BATCH, -1).numpy(), (numbered != negated).reshape(BATCH, -1).numpy()
        if (numbers - numbers[0] != copied * np.arange(BATCH)[:, None] * firsts[-1]).any():
            raise Obstacle(MIXES_SAMPLES)
        rows = np.flatnonzero(copied[0])
        columns = numbers[0, rows].astype(np.int64) - 1
        x = values[0]
        if len(values) == 1 and len(rows) == math.prod(shape) == x.size == len(np.unique(columns)):
            order = columns if x.order is None else x.order[columns]
            return Value(x.node, shape, None if (order == rows).all() else order)
        terms = []
        for value, first in zip(values, firsts, strict=False):
            own = (columns >= first) & (columns < first + value.size)
            matrix = Sparse(np.ones(own.sum()), rows[own], columns[own] - first, (math.prod(shape), value.size))
            terms.append(call.graph.sparse(value, matrix, shape))
        return call.graph.linear(terms, shape, (numbers[0] * ~copied[0]).reshape(shape))

    numbered, negated = run(1), run(-1)
    return result(numbered, negated) if isinstance(numbered, torch.Tensor) else list(map(result, numbered, negated))


@handles(
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    *("upsample_nearest1d", "upsample_nearest2d", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
def resample(call: Call) -> Value:
    """Operations that treat each channel alike, and rows apart from columns."""
    x = call[0]
    rank = 1 if call.name.endswith("1d") else 2
    if len(x.shape) < rank:
        raise Obstacle(MIXES_SAMPLES)
    extents = x.shape[-rank:]
    flat = call.run(torch.ones(1, 1, *extents, dtype=torch.float64))[0, 0].numpy()
    centre = np.unravel_index(np.abs(flat).argmax(), flat.shape)
    matrix = sparse.eye_array(math.prod(x.shape[:-rank])) / flat[centre] ** (rank - 1)
    for axis, extent in enumerate(extents):
        lines = torch.eye(extent, dtype=torch.float64).reshape(extent, 1, *np.where(np.arange(rank) == axis, extent, 1))
        response = call.run(lines.expand(extent, 1, *extents).contiguous())[:, 0].numpy()
        along = response[(slice(None), *centre[:axis], slice(None), *centre[axis + 1 :])]
        matrix = sparse.kron(matrix, sparse.coo_array(along.T), "coo")
    return call.graph.linear([call.graph.sparse(x, Sparse.of(matrix), call.shape)], call.shape)


@handles("mean", "sum")
def reduce(call: Call) -> Value:
    x = call[0]
    matrix = _reduction(x, call.axes(call.arguments.get("dim")))
    if call.name == "mean":
        matrix = replace(matrix, weight=matrix.weight * matrix.shape[0] / x.size)
    if x.order is not None:
        matrix, x = replace(matrix, columns=x.order[matrix.columns]), call.graph.stored(x)
    return call.graph.linear([call.graph.sparse(x, matrix, call.shape)], call.shape)


@handles("max_pool1d", "max_pool2d", "max_pool1d_with_indices", "max_pool2d_with_indices")
def max_pool(call: Call) -> Value:
    x, options, rank = call[0], call.arguments, 1 if "1d" in call.name else 2
    if len(x.shape) != rank + 1:
        raise Obstacle("does not pool over [N, C, ...]. Give the data a channel axis.")
    kernel, dilation = pair(options["kernel_size"], rank, 1), pair(options["dilation"], rank, 1)
    stride, padding = pair(options["stride"] or options["kernel_size"], rank, 1), pair(options["padding"], rank, 0)
    window = Conv(np.ones((x.shape[0], 1, *kernel)), grid(x.shape), grid(call.shape), stride, padding, dilation)
    return call.graph.max_pool(x, window, call.shape)


@handles("adaptive_max_pool1d", "adaptive_max_pool2d")
def adaptive_max_pool(call: Call) -> Value:
    x = call[0]
    matrix: Any = sparse.eye_array(x.shape[0])
    for before, after in zip(x.shape[1:], call.shape[1:], strict=True):
        at, to = np.arange(before), np.arange(after)[:, None]
        matrix = sparse.kron(matrix, sparse.coo_array((at >= to * before // after) & (at * after < (to + 1) * before)))
    return _largest(call, x, Sparse.of(matrix))


@handles("amax", "max", "min")
def largest(call: Call) -> Any:
    if "other" in call.arguments:
        return extreme(call)
    if call.name == "min":
        raise Obstacle("takes a minimum over an axis, which has no spiking form. Use -max(-x).")
    return _largest(call, call[0], _reduction(call[0], call.axes(call.arguments.get("dim"))))


def _reduction(x: Value, axes: list[int]) -> Sparse:
    """Ones from each value to the result that it is reduced into."""
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    rows = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), x.shape).ravel()
    return Sparse(np.ones(x.size), rows, np.arange(x.size), (math.prod(kept), x.size))


def _largest(call: Call, x: Value, members: Sparse) -> Value:
    """The largest of each row's members: a plain pooling window if there is one, or else over copies side by side."""
    window = shared(members, grid(x.shape), grid(call.shape))
    if isinstance(window, Conv) and window.groups == x.shape[0] == window.target[0] and window.weight.all():
        return call.graph.max_pool(x, window, call.shape)
    rows = members.matrix()
    width = int(np.diff(rows.indptr).max())
    columns: Array = rows.indices[np.minimum(rows.indptr[:-1, None] + np.arange(width), rows.indptr[1:, None] - 1)]
    copies = Sparse(np.ones(columns.size), np.arange(columns.size), columns.ravel(), (columns.size, x.size))
    channels, *rest = grid(call.shape)
    before, after = (channels, math.prod(rest), width), (channels, math.prod(rest), 1)
    lined_up = call.graph.linear([(x, copies)], before)
    return call.graph.max_pool(lined_up, Conv(np.ones((channels, 1, 1, width)), before, after), call.shape)

"""The neuron's fused CPU kernels. A block of one sample's neurons goes through all its steps inside the cache.

The backward pass works the forward pass out again, so that nothing is kept for it but the input. Arrays are
`[steps or 1, N, size]`; bfloat16 comes as int16. States are `[3, N, size]`, or empty where there is none.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

from neurodnn.ir.linear import Array
from neurodnn.ir.neuron import FULL_DECAY, WEIGHT_UNIT, fire, integrate
from neurodnn.nn import dynamics
from neurodnn.nn.dynamics import SURROGATES, Neurons, charge, reset_size
from neurodnn.sim.cpu.jit import LANES, kernel
from neurodnn.sim.cpu.lanes import F32, I16, I32, Lanes, Memory, Variable, branches, emitted, loop, when

# A block's parameters, state and gradients fit the first-level cache. Its rows are a line apart, so as not to collide.
BLOCK = 512
_ROW = BLOCK + LANES
# `flags` holds the fields of Rules, and then whether the parameters want gradients.
_FIRES, _TO_ZERO, _SURROGATE, _THROUGH_RESET, _LIMIT, _LEARNS = range(6)

_kernel = partial(kernel, source=dynamics.__file__)


@_kernel
def forward(
    part: int, parts: int, x: Array, neurons: Array, flags: Array, state: Array, out: Array, last: Array
) -> None:
    """Do share `part` of the work."""
    steps, samples, size = out.shape
    live = np.empty((3, _ROW), np.float32)
    for first, count, sample in _blocks(part, parts, samples, size):
        _start((live, state.ravel()[sample * size + first :], len(state) * samples * size // 3, flags, count))
        for step in range(steps):
            here = x[step % len(x), sample, first:], out[step, sample, first:]
            _advance((here[0], neurons[0, first:], size, flags, count, live, here[1]))
        if len(last):
            _finish((live, last[0, sample, first:], samples * size, flags, count))


@_kernel
def backward(
    part: int, parts: int, x: Array, neurons: Array, flags: Array, state: Array, steps: int, by_out: Array,
    by_last: Array, by_x: Array, by_neurons: Array, by_state: Array,
) -> None:  # fmt: skip
    """Fill in `by_x` and `by_state`, and add to `by_neurons[part]`."""
    _, samples, size = x.shape
    live, later = np.empty((3, _ROW), np.float32), np.empty((4, _ROW), np.float32)
    trace = np.empty((steps, 4, _ROW), np.float32)
    for first, count, sample in _blocks(part, parts, samples, size):
        _start((live, state.ravel()[sample * size + first :], len(state) * samples * size // 3, flags, count))
        for step in range(steps):
            _retrace((x[step % len(x), sample, first:], neurons[0, first:], size, flags, count, live, trace[step]))
        later[:] = 0
        for row in range(len(by_last)):
            later[row, :count] = by_last[row, sample, first : first + count]
        for step in range(steps - 1, -1, -1):
            _step_back(
                (
                    by_out[step % len(by_out), sample, first:], neurons[0, first:], size, flags, count, trace[step],
                    later, int(len(x) < steps), by_x[step % len(x), sample, first:], by_neurons[part, 0, first:],
                )
            )  # fmt: skip
        for row in range(len(by_state)):
            by_state[row, sample, first : first + count] = later[row, :count]


@partial(_kernel, parallel=True)
def forward_in_parallel(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        forward(np.int64(part), parts, *arguments)


@partial(_kernel, parallel=True)
def backward_in_parallel(parts: int, arguments: Any) -> None:
    for part in numba.prange(parts):
        backward(np.int64(part), parts, *arguments)


@_kernel
def _blocks(part: int, parts: int, samples: int, size: int) -> list[tuple[int, int, int]]:
    """The first neuron, number of neurons and sample of each block in one share."""
    total = -(-size // BLOCK) * samples
    shared = range(total * part // parts, total * (part + 1) // parts)
    return [(i // samples * BLOCK, min(BLOCK, size - i // samples * BLOCK), i % samples) for i in shared]


def _vectors(count: Lanes) -> Iterator[tuple[Lanes, int]]:
    """Loop over whole vectors, and then over the neurons that remain."""
    with loop(0, count >> (LANES.bit_length() - 1)) as vector:
        yield vector * LANES, LANES
    with loop(count & -LANES, count) as at:
        yield at, 1


def _read(memory: Memory, at: Lanes, width: int) -> Lanes:
    values = memory.load(at, width)
    return (values.to(I32) << 16).view(F32, width) if memory.element == I16 else values.to(F32)


def _write(memory: Memory, at: Lanes, values: Lanes) -> None:
    memory.store(at, (values.view(I32, values.count) + 0x8000) >> 16 if memory.element == I16 else values)


def _neurons(memory: Memory, size: Lanes, at: Lanes, width: int) -> Neurons:
    return Neurons(*(memory.load(size * row + at, width) for row in range(len(Neurons._fields))))


def _modes(flags: Memory) -> Iterator[bool]:
    """Write the loop's body once for the integer neuron, and once for the float one."""
    with branches(flags.load(_LIMIT) > 0) as arms:
        for arm, integer in zip(arms, (True, False), strict=True):
            with arm:
                yield integer


@emitted
def _start(live: Memory, state: Memory, stride: Lanes, flags: Memory, count: Lanes) -> None:
    """The integer neuron's current and voltage are held as integers, in units of voltage."""
    for at, width in _vectors(count):
        for row in range(3):
            live.store(at + row * _ROW, (at * 0).to(F32).spread(width))
            with when(stride > 0):
                value = state.load(stride * row + at, width)
                whole = (value * WEIGHT_UNIT).to(I32).view(F32, width) if row < 2 else value.to(F32)
                live.store(at + row * _ROW, whole.where(flags.load(_LIMIT) > 0, value))


@emitted
def _finish(live: Memory, last: Memory, stride: Lanes, flags: Memory, count: Lanes) -> None:
    for at, width in _vectors(count):
        for row in range(3):
            value = live.load(at + row * _ROW, width)
            whole = value.view(I32, width).to(last.element) * (1 / WEIGHT_UNIT) if row < 2 else value.to(last.element)
            last.store(stride * row + at, whole.where(flags.load(_LIMIT) > 0, value))


def _step(
    x: Memory, neurons: Memory, size: Lanes, flags: Memory, count: Lanes, live: Memory
) -> Iterator[tuple[Lanes, list[Lanes], Lanes, Lanes]]:
    """Advance `live`. Yield each vector's place, its earlier state, its voltage before the reset, and its spikes."""
    fires, to_zero, limit = flags.load(_FIRES) > 0, flags.load(_TO_ZERO).to(F32), flags.load(_LIMIT)
    for integer in _modes(flags):
        for at, width in _vectors(count):
            own, received = _neurons(neurons, size, at, width), _read(x, at, width)
            before = u, v, spike = [live.load(at + row * _ROW, width) for row in range(3)]
            if integer:
                u, v = u.view(I32, width), v.view(I32, width)
                before = [u.to(F32) * (1 / WEIGHT_UNIT), v.to(F32) * (1 / WEIGHT_UNIT), spike]
                decays = [((1 - keep) * FULL_DECAY).to(I32) for keep in own[:2]]
                bias, threshold = ((value * WEIGHT_UNIT).to(I32) for value in (own.bias, own.threshold))
                received = received.to(I32) + (own.drive - own.subtract * spike).to(I32)
                u, v = integrate(u, v, received, bias, (decays[0], decays[1]), limit.to(I32).spread(width))
                fired, after = fire(v, threshold.where(fires, limit))
                spike, v = fired.to(F32), v.to(F32) * (1 / WEIGHT_UNIT)
                u, after = u.view(F32, width), after.view(F32, width)
            else:
                u, v = charge(u, v, spike, received, own)
                spike = (v > own.threshold).to(F32).where(fires, 0)
                after = v - spike * reset_size(v, own, to_zero)
            for row, value in enumerate((u, after, spike)):
                live.store(at + row * _ROW, value)
            yield at, before, v, spike


@emitted
def _advance(x: Memory, neurons: Memory, size: Lanes, flags: Memory, count: Lanes, live: Memory, out: Memory) -> None:
    fires = flags.load(_FIRES) > 0
    for at, _, v, spike in _step(x, neurons, size, flags, count, live):
        _write(out, at, spike.where(fires, v))


@emitted
def _retrace(x: Memory, neurons: Memory, size: Lanes, flags: Memory, count: Lanes, live: Memory, trace: Memory) -> None:
    learns = flags.load(_LEARNS) > 0
    for at, before, v, _ in _step(x, neurons, size, flags, count, live):
        trace.store(at + 3 * _ROW, v)
        with when(learns):
            for row, value in enumerate(before):
                trace.store(at + row * _ROW, value)


@emitted
def _step_back(
    by_out: Memory, neurons: Memory, size: Lanes, flags: Memory, count: Lanes, trace: Memory, later: Memory,
    still: Lanes, by_x: Memory, by_neurons: Memory,
) -> None:  # fmt: skip
    """`later` has the gradients of the state that this step left, and the running sum for a still input."""
    fires, surrogate, learns = flags.load(_FIRES) > 0, flags.load(_SURROGATE), flags.load(_LEARNS) > 0
    to_zero, through_reset = flags.load(_TO_ZERO).to(F32), flags.load(_THROUGH_RESET).to(F32)
    for at, width in _vectors(count):
        own, v, grad = _neurons(neurons, size, at, width), trace.load(at + 3 * _ROW, width), _read(by_out, at, width)
        by_u, by_after, by_spike, summed = (later.load(at + row * _ROW, width) for row in range(4))
        spike, steepness = (v > own.threshold).to(F32).where(fires, 0), 1 / own.width
        slope = Variable(v)
        for index, shape in enumerate(SURROGATES.values()):
            with when((surrogate > index - 1) & (surrogate <= index)):
                slope.set(shape((v - own.threshold) * steepness))
        by_spike = grad + (by_spike - by_after * reset_size(v, own, to_zero)) * through_reset
        by_excess = (by_spike * slope.get() * steepness).where(fires, 0)
        by_v = by_after * (1 - spike * to_zero) + by_excess.where(fires, grad)
        by_u = by_u + by_v
        summed = (summed + by_u).where(still > 0, by_u)
        _write(by_x, at, summed)
        earlier = by_u * own.keep_current, by_v * own.keep_voltage, by_u * own.subtract * -1, summed
        for row, value in enumerate(earlier):
            later.store(at + row * _ROW, value)
        with when(learns):
            last_u, last_v, last_spike = (trace.load(at + row * _ROW, width) for row in range(3))
            by_threshold = (by_excess + by_after * spike * (1 - to_zero)) * -1
            for row, value in enumerate(
                (by_u * last_u, by_v * last_v, by_threshold, by_u * last_spike * -1, by_v, by_u)
            ):
                by_neurons.store(size * row + at, by_neurons.load(size * row + at, width) + value)

"""The kernel that runs one population through all its steps, a vector of neurons at a time."""

from typing import Any

import numpy as np

from neurodnn.ir.linear import Array
from neurodnn.ir.neuron import FULL_DECAY, fire, integrate
from neurodnn.sim.cpu.jit import LANES, ROWS, kernel
from neurodnn.sim.cpu.lanes import I8, I16, I32, I64, Lanes, Memory, Variable, branches, emitted, loop, when, zeros
from neurodnn.sim.cpu.tables import WORD

WIDE = 2 * LANES
# Tiles read this many bytes past the last step that they use.
OVERREAD = ROWS * WORD


@kernel
def run_population(
    arena: Array, first: int, tables: Any, given: Array, slots: Array, neurons: Array, constants: Array,
    totals: Array, voltage: Array,
) -> None:  # fmt: skip
    """Run every sample of `arena`, writing its spikes from byte `first` on.

    Besides the tables' sums, step `t` receives `given[sample or 0, slots[t]]` unless that slot is negative. `neurons`
    is bias, initial, drive and subtract, `[4, pixels, channels]`. `constants` is the first and end firing step,
    whether the population is leakless, its threshold, the voltage limit and the two decays. Spike counts are added to
    `totals`, and `voltage`, unless it is empty, gets the last voltages.
    """
    pixels, channels = totals.shape
    width, steps = tables.entries.shape[1], len(slots)
    received = np.empty((steps + ROWS) * width + LANES, np.int32)
    received = received[-np.int64(received.ctypes.data) % 64 // 4 :]
    unused = np.empty(totals.size * (len(voltage) == 0), np.int32)
    block_bytes = (constants[1] - constants[0]) * WORD
    # Blocks go outermost so that their tables stay in the cache.
    for block in range(channels // width):
        for sample in range(len(arena)):
            at = block * width
            last = voltage[sample].ravel() if len(voltage) else unused
            arguments = (
                arena[sample], first + block * block_bytes, channels // width * block_bytes, pixels, channels,
                tables.taps, tables.taps.shape[1], tables.reads, tables.runs, tables.bounds[block:], tables.entries,
                given[sample % len(given)].ravel()[at:], slots, steps, neurons[0, 0, at:], constants, received,
                totals[0, at:], last[at:],
            )  # fmt: skip
            if width == WIDE:
                _run_wide(arguments)
            else:
                _run_narrow(arguments)


def _run_block(
    width: int, spikes: Memory, first: Lanes, pixel_bytes: Lanes, pixels: Lanes, channels: Lanes, taps: Memory,
    tap_count: Lanes, reads: Memory, runs: Memory, bounds: Memory, entries: Memory, given: Memory, slots: Memory,
    steps: Lanes, neurons: Memory, constants: Memory, received: Memory, totals: Memory, last: Memory,
) -> None:  # fmt: skip
    size = pixels * channels
    with loop(0, pixels) as pixel:
        at = pixel * channels
        with loop(0, steps) as step:
            received.store(step * width, zeros(spikes, I32, width))
            with when(slots.load(step) > -1):
                received.store(step * width, given.load(slots.load(step) * size + at, width))
        with loop(bounds.load(0), bounds.load(1)) as run:
            _look_up(width, spikes, taps + pixel * tap_count, reads, runs + run * 5, entries, received)
        out = (spikes + (first + pixel * pixel_bytes)).view(I32)
        with branches(constants.load(2) > 0) as arms:
            for arm, leakless in zip(arms, (True, False), strict=True):
                with arm:
                    v, count = _run_neurons(width, leakless, received, steps, neurons + at, size, constants, out)
                    totals.store(at, totals.load(at, width) + count)
                    last.store(at, v)


def _run_neurons(
    width: int, leakless: bool, received: Memory, steps: Lanes, neurons: Memory, size: Lanes, constants: Memory,
    out: Memory,
) -> tuple[Lanes, Lanes]:  # fmt: skip
    """Write each firing step's spikes to `out`. Return the last voltages and the spike counts."""
    opens, closes = constants.load(0), constants.load(1)
    threshold, limit, current_decay, voltage_decay = (constants.load(i).to(I32).spread(width) for i in range(3, 7))
    decays = (FULL_DECAY, 0) if leakless else (current_decay, voltage_decay)
    bias, initial, drive, subtract = (neurons.load(size * i, width) for i in range(4))
    u, count, v, own = (Variable(lanes) for lanes in (bias * 0, bias * 0, initial, drive))
    for first, stop, firing in ((0, opens, False), (opens, closes, True), (closes, steps, False)):
        with loop(first, stop) as step:
            arrived = received.load(step * width, width)
            current, voltage = integrate(
                u.get(), v.get(), arrived if leakless else arrived + own.get(), bias, decays, limit
            )
            own.set(drive)
            if firing:
                fired, voltage = fire(voltage, threshold)
                out.store(step - opens, fired.bits())
                count.set((count.get() + 1).where(fired, count.get()))
                own.set(drive - subtract * fired)
            u.set(current)
            v.set(voltage)
    return v.get(), count.get()


def _look_up(
    width: int, spikes: Memory, taps: Memory, reads: Memory, run: Memory, entries: Memory, received: Memory
) -> None:
    """Add one run's sums to `received`, ROWS steps at a time."""
    first, stop, arrival, steps, exponent = map(run.load, range(5))
    with loop(0, (steps + (ROWS - 1)) >> (ROWS.bit_length() - 1)) as group:
        step = group * ROWS
        tile = [Variable(zeros(spikes, I16, width)) for _ in range(ROWS)]
        with loop(first, stop) as index:
            tap, byte, mask, shift, table = map((reads + index * 5).load, range(5))
            source, rows = spikes + (taps.load(tap) + byte + step * WORD), entries.view(I8) + table
            for row, total in enumerate(tile):
                entry = rows + ((source.load(row * WORD).to(I64) & mask) << shift)
                total.set(total.get() + entry.view(I16).load(0, width))
        for row, total in enumerate(tile):
            with when(steps > step + row):
                place = received + (arrival + step + row) * width
                place.store(0, place.load(0, width) + (total.get().to(I32) << exponent))


_run_narrow = emitted(lambda *arguments: _run_block(LANES, *arguments))
_run_wide = emitted(lambda *arguments: _run_block(WIDE, *arguments))

"""The kernel that runs one population through all its steps, a vector of neurons at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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
        feeds = LookUps(width, taps + pixel * tap_count, reads, runs, bounds, entries)
        receive(feeds, spikes, given + at, size, slots, steps, received)
        out = (spikes + (first + pixel * pixel_bytes)).view(I32)
        with branches(constants.load(2) > 0) as arms:
            for arm, leakless in zip(arms, (True, False), strict=True):
                with arm:
                    cells = Neurons(width, leakless, neurons + at, size, constants)
                    for begin, stop, firing in cells.phases(steps):
                        with loop(begin, stop) as step:
                            cells.advance(received.load(step * width, width), out + (step - begin) if firing else None)
                    totals.store(at, totals.load(at, width) + cells.count.get())
                    last.store(at, cells.v.get())


class Neurons:
    """A vector of neurons, whose state lives in registers."""

    def __init__(self, width: int, leakless: bool, neurons: Memory, size: Lanes, constants: Memory) -> None:
        self._leakless, self.opens, self.closes = leakless, constants.load(0), constants.load(1)
        self._threshold, self._limit, *decays = (constants.load(i).to(I32).spread(width) for i in range(3, 7))
        self._decays = (FULL_DECAY, 0) if leakless else (decays[0], decays[1])
        self._bias, initial, self._drive, self._subtract = (neurons.load(size * i, width) for i in range(4))
        self.u, self.count, self.v, self.own = map(Variable, (initial * 0, initial * 0, initial, self._drive))

    def phases(self, steps: Lanes) -> tuple[tuple[Any, Lanes, bool], ...]:
        """The first and end step before, in and after the window, and whether neurons can fire then."""
        return (0, self.opens, False), (self.opens, self.closes, True), (self.closes, steps, False)

    def advance(self, arrived: Lanes, out: Memory | None) -> None:
        """Take a step. With a word to write their spikes to, the neurons can fire."""
        arrived = arrived if self._leakless else arrived + self.own.get()
        u, v = integrate(self.u.get(), self.v.get(), arrived, self._bias, self._decays, self._limit)
        self.own.set(self._drive)
        if out is not None:
            fired, v = fire(v, self._threshold)
            out.store(0, fired.bits())
            self.count.set((self.count.get() + 1).where(fired, self.count.get()))
            self.own.set(self._drive - self._subtract * fired)
        self.u.set(u)
        self.v.set(v)


class LookUps(NamedTuple):
    """The Tables of one block of channels, at one pixel."""

    width: int
    taps: Memory
    reads: Memory
    runs: Memory
    bounds: Memory
    entries: Memory

    @contextmanager
    def each_run(self) -> Iterator[tuple[Memory, Lanes, Lanes]]:
        """Loop over the runs, each with its first target step and its number of steps."""
        with loop(self.bounds.load(0), self.bounds.load(1)) as index:
            run = self.runs + index * 5
            yield run, run.load(2), run.load(3)

    def sums(self, run: Memory, spikes: Memory, stride: Lanes | int) -> list[Lanes]:
        """A run's sums for ROWS sets of spikes, which lie `stride` bytes apart."""
        tile = [Variable(zeros(spikes, I16, self.width)) for _ in range(ROWS)]
        with loop(run.load(0), run.load(1)) as index:
            tap, byte, mask, shift, table = map((self.reads + index * 5).load, range(5))
            source, rows = spikes + (self.taps.load(tap) + byte), self.entries.view(I8) + table
            for row, total in enumerate(tile):
                entry = rows + ((source.load(stride * row).to(I64) & mask) << shift)
                total.set(total.get() + entry.view(I16).load(0, self.width))
        return [total.get().to(I32) << run.load(4) for total in tile]


def receive(
    feeds: LookUps, spikes: Memory, given: Memory, size: Lanes, slots: Memory, steps: Lanes, received: Memory
) -> None:
    """Fill `received[step]` with all that is known before the population runs, ROWS steps at a time."""
    width = feeds.width
    with loop(0, steps) as step:
        received.store(step * width, zeros(spikes, I32, width))
        with when(slots.load(step) > -1):
            received.store(step * width, given.load(slots.load(step) * size, width))
    with feeds.each_run() as (run, arrival, length), loop(0, (length + (ROWS - 1)) >> (ROWS.bit_length() - 1)) as group:
        step = group * ROWS
        for row, sums in enumerate(feeds.sums(run, spikes + step * WORD, WORD)):
            with when(length > step + row):
                place = received + (arrival + step + row) * width
                place.store(0, place.load(0, width) + sums)


_run_narrow = emitted(lambda *arguments: _run_block(LANES, *arguments))
_run_wide = emitted(lambda *arguments: _run_block(WIDE, *arguments))

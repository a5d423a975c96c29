"""The kernel for a population that feeds itself: all its neurons take each step together, ROWS samples at a time."""

from typing import Any

import numpy as np

from neurodnn.ir.linear import Array
from neurodnn.sim.cpu.jit import ROWS, kernel
from neurodnn.sim.cpu.lanes import I32, Lanes, Memory, emitted, loop, when
from neurodnn.sim.cpu.step_kernel import WIDE, LookUps, Neurons, receive
from neurodnn.sim.cpu.tables import WORD


@kernel
def run_recurrent(
    arena: Array, first: int, tables: Any, given: Array, slots: Array, neurons: Array, constants: Array,
    totals: Array, voltage: Array, samples: int, own: Any,
) -> None:  # fmt: skip
    """As `run_population`, for the first `samples` of an arena of whole tiles. `own` are the recurrent tables."""
    pixels, channels = totals.shape
    blocks, steps, block_bytes = channels // WIDE, len(slots), (constants[1] - constants[0]) * WORD
    received = np.empty((blocks, pixels, ROWS, steps, WIDE), np.int32)
    state = np.empty((blocks, pixels, ROWS, 4, WIDE), np.int32)
    for top in range(0, samples, ROWS):
        rows = min(ROWS, samples - top)
        for block, pixel, row in np.ndindex(blocks, pixels, rows):
            at = block * WIDE
            _start(
                (
                    arena[top + row], tables.taps[pixel], tables.reads, tables.runs, tables.bounds[block:],
                    tables.entries, given[(top + row) % len(given)].ravel()[pixel * channels + at :], totals.size,
                    slots, steps, neurons[0, pixel, at:], constants, received[block, pixel, row],
                    state[block, pixel, row],
                )
            )  # fmt: skip
        for step, block, pixel in np.ndindex(steps, blocks, pixels):
            _step(
                (
                    arena[top], arena.shape[1], rows, first + (pixel * blocks + block) * block_bytes, own.taps[pixel],
                    own.reads, own.runs, own.bounds[block:], own.entries, totals.size, step, steps,
                    neurons[0, pixel, block * WIDE :], constants, received[block, pixel], state[block, pixel],
                )
            )  # fmt: skip
        for block, pixel, row, lane in np.ndindex(blocks, pixels, rows, WIDE):
            totals[pixel, block * WIDE + lane] += state[block, pixel, row, 3, lane]
            if len(voltage):
                voltage[top + row, pixel, block * WIDE + lane] = state[block, pixel, row, 1, lane]


@emitted
def _start(
    spikes: Memory, taps: Memory, reads: Memory, runs: Memory, bounds: Memory, entries: Memory, given: Memory,
    size: Lanes, slots: Memory, steps: Lanes, neurons: Memory, constants: Memory, received: Memory, state: Memory,
) -> None:  # fmt: skip
    receive(LookUps(WIDE, taps, reads, runs, bounds, entries), spikes, given, size, slots, steps, received)
    _keep(Neurons(WIDE, False, neurons, size, constants), state)


@emitted
def _step(
    spikes: Memory, sample_bytes: Lanes, rows: Lanes, first: Lanes, taps: Memory, reads: Memory, runs: Memory,
    bounds: Memory, entries: Memory, size: Lanes, step: Lanes, steps: Lanes, neurons: Memory, constants: Memory,
    received: Memory, state: Memory,
) -> None:  # fmt: skip
    own = LookUps(WIDE, taps, reads, runs, bounds, entries)
    with own.each_run() as (run, arrival, length), when((arrival <= step) & (arrival + length > step)):
        for row, sums in enumerate(own.sums(run, spikes + (step - arrival) * WORD, sample_bytes)):
            place = received + (steps * row + step) * WIDE
            place.store(0, place.load(0, WIDE) + sums)
    cells = Neurons(WIDE, False, neurons, size, constants)
    for begin, stop, firing in cells.phases(steps):
        with when((step + 1 > begin) & (stop > step)), loop(0, rows) as row_index:
            kept = state + row_index * (4 * WIDE)
            for index, variable in enumerate((cells.u, cells.v, cells.own, cells.count)):
                variable.set(kept.load(index * WIDE, WIDE))
            out = (spikes + (first + row_index * sample_bytes)).view(I32) + (step - cells.opens)
            cells.advance(received.load((row_index * steps + step) * WIDE, WIDE), out if firing else None)
            _keep(cells, kept)


def _keep(cells: Neurons, state: Memory) -> None:
    for index, variable in enumerate((cells.u, cells.v, cells.own, cells.count)):
        state.store(index * WIDE, variable.get())

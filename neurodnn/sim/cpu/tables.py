"""Projections from spikes, as table look-ups: each byte of spikes selects a ready-made sum of eight weight rows."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from neurodnn.ir.linear import Array, Conv
from neurodnn.sim.cpu.layout import Chunks, Layout

# A step's spikes for one block of channels are one little-endian word.
WORD = 4
# Above this size a block's tables leave the cache, and half-bytes select from tables an eighth as large.
CACHE_BYTES = 1_300_000


@dataclass(frozen=True)
class Train:
    """Where a population's spikes lie in a sample's bytes: words `[pixels + 1, blocks, steps]`, from `first` on."""

    layout: Layout
    steps: range
    first: int

    @property
    def stop(self) -> int:
        return self.first + (self.layout.pixels + 1) * self.layout.blocks * len(self.steps) * WORD

    def unpack(self, arena: Array) -> Array:
        """Boolean `[steps, N, size]`."""
        layout = self.layout
        words = arena[:, self.first : self.stop].reshape(len(arena), layout.pixels + 1, layout.blocks, -1, WORD)
        bits = np.unpackbits(words[..., : layout.width // 8].transpose(3, 0, 1, 2, 4), axis=-1, bitorder="little")
        return layout.unpack(bits.reshape(*bits.shape[:3], layout.channels)).view(bool)


@dataclass(frozen=True)
class Feed:
    """A convolution that reads `train` on the steps `sending`, which arrive from the target's step `arrival` on."""

    conv: Conv
    exponent: int
    train: Train
    sending: range
    arrival: int


class Tables(NamedTuple):
    """All of one population's look-ups."""

    # [pixel, tap]: the first byte of the source pixel.
    taps: Array
    # [look-up]: tap, byte within the pixel, bit mask, shift from masked bits to table bytes, first table byte.
    reads: Array
    # [run]: first and end look-up, first target step, number of steps, exponent. A run's sum fits 16 bits.
    runs: Array
    # The runs from bounds[b] to bounds[b + 1] feed block b.
    bounds: Array
    # [entry, width]
    entries: Array


def build_tables(feeds: list[Feed], target: Layout) -> Tables:
    taps, reads = [np.zeros((target.pixels, 0))], [np.zeros((0, 5))]
    entries = [np.zeros((0, target.width), np.int16)]
    runs: list[tuple[int, ...]] = []
    row_bytes = 2 * target.width
    for feed in feeds:
        depth = 8
        chunks = Chunks.of(feed.conv, depth, target.width)
        if np.diff(chunks.bounds).max() * 256 * row_bytes > CACHE_BYTES:
            depth = 4
            chunks = Chunks.of(feed.conv, depth, target.width)
        source, block_bytes = feed.train.layout, len(feed.train.steps) * WORD
        block, bit = np.divmod(chunks.channel, source.width)
        first_read, first_tap, first_entry = sum(map(len, reads)), sum(t.shape[1] for t in taps), sum(map(len, entries))
        columns = [
            first_tap + chunks.tap,
            block * block_bytes + (feed.sending.start - feed.train.steps.start) * WORD + bit // 8,
            (2**depth - 1) << (bit % 8),
            row_bytes.bit_length() - 1 - bit % 8,
            (first_entry + np.arange(len(bit)) * 2**depth) * row_bytes,
        ]
        reads.append(np.stack(columns, 1))
        taps.append(feed.train.first + feed.conv.taps() * source.blocks * block_bytes)
        entries.append(_subset_sums(chunks.weight).reshape(-1, target.width))
        timing = feed.arrival, len(feed.sending), feed.exponent
        for index in range(target.blocks):
            cuts = first_read + _narrow_runs(chunks.weight, *chunks.bounds[index : index + 2])
            runs += [(index, first, stop, *timing) for first, stop in pairwise(cuts)]
    ordered = np.array(sorted(runs), np.int64).reshape(-1, 6)
    return Tables(
        np.concatenate(taps, 1).astype(np.int64),
        np.concatenate(reads).astype(np.int64),
        ordered[:, 1:].copy(),
        np.searchsorted(ordered[:, 0], np.arange(target.blocks + 1)),
        _aligned(entries),
    )


def _subset_sums(weight: Array) -> Array:
    """`[piece, depth, width]` to `[piece, 2 ** depth, width]`: entry `e` sums the rows whose bits are set in `e`."""
    pieces, depth, width = weight.shape
    sums = np.zeros((pieces, 2**depth, width), np.int16)
    for bit in range(depth):
        np.add(sums[:, : 2**bit], weight[:, bit, None], out=sums[:, 2**bit : 2 ** (bit + 1)])
    return sums


def _narrow_runs(weight: Array, first: int, stop: int) -> Array:
    """Cut pieces `first` to `stop` so that no choice of spikes takes a run's sum past 16 bits."""
    reach = np.concatenate([(sign * weight[first:stop]).clip(0).sum(1) for sign in (1, -1)], 1)
    climb = np.concatenate([np.zeros((1, reach.shape[1]), np.int64), reach.cumsum(0)])
    cuts = [0]
    while cuts[-1] < stop - first:
        cuts.append(int(((climb - climb[cuts[-1]]).max(1) < 2**15).sum()) - 1)
    return np.add(cuts, first, dtype=np.int64)


def _aligned(parts: list[Array]) -> Array:
    """Concatenate so that no entry straddles two cache lines."""
    size = sum(part.size for part in parts)
    room = np.empty(size + 32, np.int16)
    entries: Array = room[-room.ctypes.data % 64 // 2 :][:size].reshape(-1, parts[0].shape[1])
    return np.concatenate(parts, out=entries)

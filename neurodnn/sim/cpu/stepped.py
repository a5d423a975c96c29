"""Step-by-step simulation on bit-packed spikes, one population after another."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from neurodnn.ir.algebra import is_diagonal
from neurodnn.ir.linear import Array, grid
from neurodnn.ir.network import CLOCK, INPUT, Network, Population, Projection
from neurodnn.sim.activity import Activity
from neurodnn.sim.cpu.jit import LANES, ROWS
from neurodnn.sim.cpu.layout import Layout, as_conv, round_up
from neurodnn.sim.cpu.multiply import InputProduct
from neurodnn.sim.cpu.recurrent_kernel import run_recurrent
from neurodnn.sim.cpu.step_kernel import OVERREAD, WIDE, run_population
from neurodnn.sim.cpu.tables import Feed, Train, build_tables
from neurodnn.sim.reference import deliver


class Stepped:
    def __init__(self, network: Network) -> None:
        self._trains: dict[str, Train] = {}
        used = 0
        for population in network.populations:
            wide = population.shape[0] > LANES or any(map(_is_recurrent, network.incoming(population)))
            layout = Layout.of(population.shape, WIDE if wide else LANES)
            self._trains[population.name] = train = Train(layout, population.firing, used)
            used = train.stop
        self.sample_bytes = used + OVERREAD
        self._readout = network.readout.population
        self._stages = {p.name: _Stage(network, p, self._trains) for p in network.populations}

    def __call__(self, codes: Array, record: bool) -> Activity:
        arena = np.zeros((round_up(len(codes), ROWS), self.sample_bytes), np.uint8)
        results = {name: stage(arena, codes, name == self._readout) for name, stage in self._stages.items()}
        trains = {name: train.unpack(arena[: len(codes)]) for name, train in self._trains.items() if record}
        return Activity(results[self._readout][1], {name: totals for name, (totals, _) in results.items()}, trains)


def can_step(network: Network) -> bool:
    """Recurrent synapses must be a convolution, or dense within a flat population."""
    grids = {population.name: grid(population.shape) for population in network.populations}
    return all(as_conv(p.synapses, grids[p.source], grids[p.target]) for p in network.projections if _is_recurrent(p))


def _is_recurrent(projection: Projection) -> bool:
    """A neuron's own spike, a step later, is only a subtraction."""
    return projection.source == projection.target and not (is_diagonal(projection.synapses) and projection.delay == 1)


class _Stage:
    """One population. What no table can deliver (the input, the clock, irregular synapses) is worked out first."""

    def __init__(self, network: Network, population: Population, trains: dict[str, Train]) -> None:
        self._train = trains[population.name]
        self._layout = layout = self._train.layout
        self._inputs: list[tuple[InputProduct, range, range]] = []
        self._irregular: list[tuple[Projection, Train, range, range]] = []
        self._pulses: list[tuple[Iterable[int], Array]] = []
        feeds: list[Feed] = []
        own: list[Feed] = []
        subtract = population.each(population.subtract)
        for projection in network.incoming(population):
            sending, lag = network.sending(projection), projection.delay - population.start
            arrivals = range(sending.start + lag, sending.stop + lag)
            if not sending:
                continue
            if projection.source == INPUT:
                self._inputs.append((InputProduct(projection, layout), sending, arrivals))
            elif projection.source == CLOCK:
                live, steps = projection.synapses.fan_out() > 0, defaultdict(list)
                for sent, arrival in zip(sending, arrivals, strict=True):
                    steps[tuple(network.ticks(sent) & live)].append(arrival)
                for lines in filter(any, steps):
                    self._pulses.append((steps[lines], layout.pack(deliver(projection, np.array([lines])))))
            elif projection.source == population.name and not _is_recurrent(projection):
                subtract = subtract - deliver(projection, np.ones((1, population.size)))[0]
            else:
                source = trains[projection.source]
                if conv := as_conv(projection.synapses, source.layout.grid, grid(population.shape)):
                    feed = Feed(conv, projection.exponent, source, sending, arrivals.start)
                    (own if source is self._train else feeds).append(feed)
                else:
                    self._irregular.append((projection, source, sending, arrivals))
        self._tables, self._own = build_tables(feeds, layout), build_tables(own, layout) if own else None
        self._duration = population.duration
        parameters = map(population.each, (population.bias, population.initial, population.drive))
        self._neurons = layout.pack(np.stack([*parameters, subtract]))
        window = population.firing.start - population.start, population.firing.stop - population.start
        leakless = population.leakless and not subtract.any()
        self._constants = np.array([*window, leakless, population.threshold, network.voltage_limit, *population.decays])

    def __call__(self, arena: Array, codes: Array, keep_voltage: bool) -> tuple[Array, Array]:
        """Each neuron's total spikes, and its last voltages if wanted."""
        layout = self._layout
        totals = np.zeros((layout.pixels, layout.channels), np.int32)
        voltage = np.empty((len(codes) * keep_voltage, *totals.shape), np.int32)
        given = self._given(arena[: len(codes)], codes)
        arguments = self._train.first, self._tables, *given, self._neurons, self._constants, totals, voltage
        if self._own:
            run_recurrent(arena, *arguments, len(codes), self._own)
        else:
            run_population(arena[: len(codes)], *arguments)
        return layout.unpack(totals), layout.unpack(voltage)

    def _given(self, arena: Array, codes: Array) -> tuple[Array, Array]:
        """The distinct sums that steps receive, `[N or 1, slot, pixels, channels]`, and each step's slot."""
        parts = list(self._pulses)
        for product, sending, arrivals in self._inputs:
            if codes.ndim == 2:
                parts.append((arrivals, product(codes)[: len(codes)]))
            else:
                frames = codes.reshape(-1, codes.shape[2])
                sums = product(frames)[: len(frames)].reshape(*codes.shape[:2], self._layout.pixels, -1)
                parts += [([step], sums[:, sent]) for sent, step in zip(sending, arrivals, strict=True)]
        for projection, source, sending, arrivals in self._irregular:
            spikes = source.unpack(arena)[sending.start - source.steps.start :]
            for step, sent in zip(arrivals, spikes, strict=False):
                parts.append(([step], self._layout.pack(deliver(projection, sent))))
        arriving = defaultdict(list)
        for index, (steps, _) in enumerate(parts):
            for step in steps:
                arriving[step].append(index)
        slots = np.full(self._duration, -1)
        mixes: dict[tuple[int, ...], int] = {}
        for step, indices in arriving.items():
            slots[step] = mixes.setdefault(tuple(indices), len(mixes))
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0][1][:, None]), slots
        samples = max((len(sums) for _, sums in parts), default=1)
        given = np.zeros((samples, len(mixes), self._layout.pixels, self._layout.channels), np.int32)
        for mix, slot in mixes.items():
            for index in mix:
                given[:, slot] += parts[index][1]
        return given, slots

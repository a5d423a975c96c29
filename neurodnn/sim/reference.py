"""The `reference` back end: the network's definition, step by step in plain NumPy."""

from collections.abc import Callable, Iterator

import numpy as np

from neurodnn.ir.linear import Array
from neurodnn.ir.network import CLOCK, INPUT, Network, Population, Projection
from neurodnn.ir.neuron import fire, integrate
from neurodnn.sim.activity import Activity


def run(network: Network, codes: Array, record: bool, traces: dict[str, list[Array]] | None = None) -> Activity:
    """`traces` is given each population's voltages, as every step leaves them."""
    trains: dict[str, Array] = {}
    voltages = {}

    def sent(source: str, step: int) -> Array:
        if source == CLOCK:
            return network.ticks(step)[None]
        if source == INPUT:
            return codes if codes.ndim == 2 else codes[:, step]
        return np.asarray(trains[source][step - network.firing(source).start])

    for population in network.populations:
        trains[population.name] = train = np.zeros((len(population.firing), len(codes), population.size), bool)
        for voltage in _run_population(network, population, sent, train):
            if traces is not None:
                traces.setdefault(population.name, []).append(voltage.astype(np.int32))
        voltages[population.name] = voltage
    totals = {name: train.sum((0, 1)) for name, train in trains.items()}
    return Activity(voltages[network.readout.population], totals, trains if record else {})


def deliver(projection: Projection, spikes: Array) -> Array:
    """What the target neurons receive, `[N, size]`, for spikes `[N, source size]`."""
    return np.floor(projection.synapses.apply(spikes) * 2.0**projection.exponent).astype(np.int64)


def _run_population(
    network: Network, population: Population, sent: Callable[[str, int], Array], train: Array
) -> Iterator[Array]:
    """Fill in `train`, and yield each step's voltage."""
    bias, drive, subtract = map(population.each, (population.bias, population.drive, population.subtract))
    u = spikes = np.zeros(train.shape[1:], np.int64)
    v = u + population.each(population.initial)
    incoming = [(projection, network.sending(projection)) for projection in network.incoming(population)]
    for step in range(population.start, population.stop):
        received = drive - subtract * spikes
        for projection, sending in incoming:
            if step - projection.delay in sending:
                received += deliver(projection, sent(projection.source, step - projection.delay))
        u, v = integrate(u, v, received, bias, population.decays, network.voltage_limit)
        spikes = np.zeros_like(u)
        if step in population.firing:
            spikes, v = fire(v, population.threshold)
            train[step - population.firing.start] = spikes
        yield v

"""`simulate`: a network on any amount of data, a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from neurodnn.data.labels import renumbered, score
from neurodnn.data.sources import as_source, batches
from neurodnn.data.split import Split, as_array
from neurodnn.errors import NeuroDNNError
from neurodnn.hardware.lower import lower
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network, Population, as_network
from neurodnn.progress import task
from neurodnn.sim.activity import Activity
from neurodnn.sim.cost import clock_operations, wiring
from neurodnn.sim.run import run

MAX_RECORDED_BYTES = 1 << 32


@dataclass(frozen=True)
class Result:
    """Counts are means over the samples.

    `synops` counts spike deliveries through the model's own non-zero weights, `overhead_synops` those that lowering
    adds, and `input_multiplies` the first layer's work on graded input. `spikes` is there when recorded: each
    population's booleans, `[time, N, ...]`, with time counted from the sample's input.
    """

    output: Array = field(repr=False)
    accuracy: float | None
    rmse: float | None
    samples: int
    steps: int
    latency: int
    period: int
    synops: float
    input_multiplies: int
    connection_sparsity: float
    spikes_per_sample: float
    spikes: dict[str, Array] | None = field(repr=False)
    _network: Network = field(repr=False)
    _feedback: float = field(repr=False)

    @cached_property
    def overhead_synops(self) -> float:
        return self._feedback + clock_operations(self._network if self._network.clock else lower(self._network))

    def figures(self) -> dict[str, Any]:
        names = ("accuracy", "rmse", "samples", "steps", "latency", "period", "synops", "overhead_synops")
        return {name: getattr(self, name) for name in (*names, "input_multiplies", "connection_sparsity")}


def simulate(
    network: Network, x: Any, y: Any = None, *, backend: str = "auto", record: bool = False, stepped: bool = False
) -> Result:
    """Run `x`, in the form that `convert` was given: an array or tensor, a pair (x, y), or a data set's test split.

    Every back end gives the same spikes. `stepped=True` forbids the closed form of staged networks.
    """
    source = as_source(x if y is None else (x, y), "test", as_network(network).encoder.shape)
    labels: list[Array] = []
    sample_bytes = sum(p.size * len(p.firing) for p in network.populations) * record

    def runs() -> Iterator[Activity]:
        seen, known = 0, len(source) if isinstance(source, Split) else None
        with task("Simulating", known) as advance:
            for batch in batches(source):
                seen += len(batch.x)
                if (known or seen) * sample_bytes > MAX_RECORDED_BYTES:
                    most = MAX_RECORDED_BYTES // sample_bytes
                    raise NeuroDNNError(
                        f"Recording so many spikes would take over 4 GB. Record {most} samples or fewer."
                    )
                labels.extend([] if batch.y is None else [as_array(batch.y)])
                yield run(network, batch.x, backend, record, stepped)
                advance(len(batch.x))

    activity = Activity.join(runs())
    output, counts = network.readout.decode(activity.voltage), wiring(network)
    scores = {}
    if labels:
        truth = renumbered(np.concatenate(labels), source.classes, network.classes, (*output.shape, 1)[1])
        scores = score(output, truth, network.readout.activation == "sigmoid")
    span = max(population.stop for population in network.populations)
    return Result(
        output,
        scores.get("accuracy"),
        scores.get("rmse"),
        len(output),
        network.steps,
        network.latency,
        network.period,
        counts.synops(activity.totals) / len(output),
        counts.input_multiplies,
        counts.sparsity,
        sum(int(total.sum()) for total in activity.totals.values()) / len(output),
        {p.name: _timeline(p, activity.trains[p.name], span) for p in network.populations} if record else None,
        network,
        counts.feedback_operations(activity.totals) / len(output),
    )


def _timeline(population: Population, train: Array, span: int) -> Array:
    """Silent steps are never written, so the system gives them no memory."""
    spikes = np.zeros((span, *train.shape[1:]), bool)
    spikes[population.firing.start : population.firing.stop] = train
    return spikes.reshape(span, train.shape[1], *population.shape)

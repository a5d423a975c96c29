"""Run encoded inputs on a chosen back end."""

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.sim import reference
from neurodnn.sim.activity import Activity

BACKENDS = ("auto", "cpu", "reference")

_REFERENCE_NEURONS = 1 << 20


def run(network: Network, x: Array, backend: str = "auto", record: bool = False, stepped: bool = False) -> Activity:
    """Simulate float32 `[N, ...]` inputs."""
    if backend not in BACKENDS:
        raise NeuroDNNError(f"There is no back end {backend!r}. Choose from {', '.join(BACKENDS)}.")
    codes = network.encoder.encode(x)
    if backend == "reference":
        size = max(1, _REFERENCE_NEURONS // sum(population.size for population in network.populations))
        return Activity.join(reference.run(network, codes[at : at + size], record) for at in range(0, len(x), size))
    from neurodnn.sim.cpu import backend as cpu  # numba is slow to import

    return cpu.run(network, codes, record, stepped)

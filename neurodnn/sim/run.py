"""Run encoded inputs on a chosen back end."""

from neurodnn.errors import NeuroDNNError
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.sim import reference
from neurodnn.sim.activity import Activity

BACKENDS = ("auto", "cpu", "reference", "cuda")

_REFERENCE_NEURONS = 1 << 20


def run(network: Network, x: Array, backend: str = "auto", record: bool = False, stepped: bool = False) -> Activity:
    """Simulate float32 `[N, ...]` inputs."""
    if backend not in BACKENDS:
        raise NeuroDNNError(f"There is no back end {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if backend == "cuda":  # never chosen by "auto" while its kernels are unmeasured
        from neurodnn.sim.cuda import backend as cuda  # torch is slow to import

        return cuda.run(network, x, record)
    if backend == "reference":
        codes = network.encoder.encode(x)
        size = max(1, _REFERENCE_NEURONS // sum(population.size for population in network.populations))
        return Activity.join(reference.run(network, codes[at : at + size], record) for at in range(0, len(x), size))
    from neurodnn.sim.cpu import backend as cpu  # numba is slow to import

    return cpu.run(network, x, record, stepped)

"""The `cpu` back end: blocks of samples, each through the whole network on its own thread."""

from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from weakref import WeakKeyDictionary

import numba
import numpy as np

from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.sim import reference
from neurodnn.sim.activity import Activity
from neurodnn.sim.cpu.closed import ClosedForm, has_closed_form
from neurodnn.sim.cpu.jit import ROWS
from neurodnn.sim.cpu.layout import round_up
from neurodnn.sim.cpu.stepped import Stepped, can_step

# A block's widest layer has about this many neurons: enough to hide Python's share, and few enough for the cache.
BLOCK_NEURONS = 1 << 19
BLOCK_BYTES = 1 << 26

# Networks cannot change, so their tables are built once and live as long as they do.
_closed: WeakKeyDictionary[Network, ClosedForm | None] = WeakKeyDictionary()
_stepped: WeakKeyDictionary[Network, Stepped | None] = WeakKeyDictionary()
_building = Lock()


def run(network: Network, codes: Array, record: bool, stepped: bool) -> Activity:
    """Use the closed form if it is allowed, exists and holds for the block; otherwise step."""
    closed = None if record or stepped else _closed_form(network)

    def run_block(block: Array) -> Activity:
        if closed and (activity := closed(block)):
            return activity
        if not (stepper := _stepper(network)):
            return reference.run(network, block, record)
        size = max(1, BLOCK_BYTES // stepper.sample_bytes)
        return Activity.join(stepper(block[at : at + size], record) for at in range(0, len(block), size))

    threads = numba.config.NUMBA_NUM_THREADS
    widest = max(network.encoder.size, *(population.size for population in network.populations))
    widest *= codes[0].size // network.encoder.size
    rounds = -(-len(codes) * widest // (BLOCK_NEURONS * threads))
    size = round_up(-(-len(codes) // (rounds * threads)), ROWS if closed else 1)
    blocks = [np.ascontiguousarray(codes[at : at + size]) for at in range(0, len(codes), size)]
    if len(blocks) == 1:
        return run_block(blocks[0])
    with ThreadPoolExecutor(threads) as pool:
        return Activity.join(pool.map(run_block, blocks))


def _closed_form(network: Network) -> ClosedForm | None:
    with _building:
        if network not in _closed:
            _closed[network] = ClosedForm(network) if has_closed_form(network) else None
        return _closed[network]


def _stepper(network: Network) -> Stepped | None:
    with _building:
        if network not in _stepped:
            _stepped[network] = Stepped(network) if can_step(network) else None
        return _stepped[network]

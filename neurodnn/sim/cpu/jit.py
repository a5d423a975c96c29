"""How kernels are compiled, and the tile sizes that suit this machine."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from neurodnn.ir import neuron
from neurodnn.sim.cpu import lanes

# Sums in a vector, and vectors in a tile. A tile must fit the registers, of which AVX-512 has the most.
LANES = 16
ROWS = 8 if binding.get_host_cpu_features().get("avx512bw") else 4

# numba's cache notices changes to a kernel's own file only, so these files' checksum goes in its name.
_SOURCES = zlib.crc32(b"".join(Path(str(file)).read_bytes() for file in (neuron.__file__, lanes.__file__, __file__)))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, for every shape, and cache on disk. Kernels release the GIL, so threads use all cores."""
    function.__qualname__ += f"_{_SOURCES:x}"
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)

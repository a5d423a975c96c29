"""Reading the ledger that a network carries. It may be empty, and it comes from a file, so only numbers are taken."""

import math
from typing import Any

from neurodnn.ir.network import Network

STAGES = ("float", "folded", "quantised", "spiking")


def figure(network: Network, name: str) -> float | None:
    return _numbers(network.ledger).get(name)


def stages(network: Network) -> dict[str, dict[str, float]]:
    """Each stage's `error` and `agreement`, and its `accuracy` or `rmse` if the calibration data had labels."""
    held = network.ledger.get("stages")
    return {name: _numbers(held[name]) for name in STAGES if isinstance(held, dict) and name in held}


def layers(network: Network) -> dict[str, dict[str, float]]:
    """Each layer's `error`, `added_error`, `saturation` and `silence`."""
    held = network.ledger.get("layers")
    rows = held if isinstance(held, list | tuple) else ()
    return {str(row.get("name")): _numbers(row) for row in rows if isinstance(row, dict)}


def _numbers(table: Any) -> dict[str, float]:
    items = table.items() if isinstance(table, dict) else ()
    return {key: value for key, value in items if isinstance(value, int | float) and abs(value) < math.inf}

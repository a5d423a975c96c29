"""The neuron: Loihi's current-based leaky integrate-and-fire unit, as Lava's fixed-point model computes it.

    u = wrap(decay(u) + 64 * received)
    v = clip(decay(v) + u + bias)
    spike where v > threshold, and then v = 0

The update uses plain operators only and stays within 32 bits, so that NumPy can run it and the `cpu` back end can
trace it into vector instructions.
"""

from typing import Any

# One unit of weight is this many units of current and voltage.
WEIGHT_UNIT = 64
# A decay is the share lost each step, out of this.
FULL_DECAY = 4096


def integrate(u: Any, v: Any, received: Any, bias: Any, decays: tuple[Any, Any], limit: Any) -> tuple[Any, Any]:
    """Advance current and voltage by one step, given the summed weights that arrive. `limit` is 2^23 - 1 on Loihi."""
    u = ((_decayed(u, decays[0]) + received * WEIGHT_UNIT + limit) & (limit * 2 + 1)) - limit
    return u, (_decayed(v, decays[1]) + (u + bias)).clip(0 - limit, limit)


def fire(v: Any, threshold: Any) -> tuple[Any, Any]:
    """The spikes, and the voltage after their reset."""
    return v > threshold, v * (v <= threshold)


def _decayed(x: Any, decay: Any) -> Any:
    """`x * (4096 - decay) / 4096`, rounded toward zero. The product is split because it needs 37 bits."""
    if isinstance(decay, int) and decay in (0, FULL_DECAY):
        return 0 if decay else x
    keep, sign = FULL_DECAY - decay, x >> 31
    if isinstance(decay, int) and decay in (1, FULL_DECAY - 1):
        return (x + (sign & 4095)) >> 12 if keep == 1 else x - ((x + 4095 - (sign & 4095)) >> 12)
    return (x >> 12) * keep + (((x & 4095) * keep + (sign & 4095)) >> 12)

"""Trainable spiking layers over `[time, N, ...]`."""

from neurodnn.nn.layers import IF, LI, LIF, CubaLIF
from neurodnn.nn.synapses import Delay, DelayedLinear, OverTime

__all__ = ["IF", "LI", "LIF", "CubaLIF", "Delay", "DelayedLinear", "OverTime"]

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from neurodnn.ir.neuron import fire, integrate

LIMIT = 2**23 - 1
STATES, DECAYS = st.integers(-LIMIT, LIMIT), st.integers(0, 4096)


@given(STATES, STATES, st.integers(-(2**18), 2**18), STATES, DECAYS, DECAYS)
def test_update_in_32_bits_equals_the_equations_in_exact_integers(u, v, received, bias, du, dv):
    def decayed(x, decay):
        return (1 if x > 0 else -1) * (abs(x) * (4096 - decay) // 4096)

    current = decayed(u, du) + 64 * received
    while not -(2**23) < current <= 2**23:
        current -= 2**24 if current > 0 else -(2**24)
    voltage = max(-LIMIT, min(LIMIT, decayed(v, dv) + current + bias))
    got = integrate(*(np.array([n], np.int32) for n in (u, v, received, bias)), (du, dv), LIMIT)
    assert [n.item() for n in got] == [current, voltage]


def test_fires_only_above_the_threshold_and_resets_to_zero():
    spikes, v = fire(np.array([63, 64, 65]), 64)
    assert (spikes.tolist(), v.tolist()) == ([False, False, True], [63, 64, 0])

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import Residual, images, inputs, recurrent_network, small_cnn, staged_network

import neurodnn as nd
from neurodnn.ir.linear import Conv, Dense, Sparse
from neurodnn.ir.network import CLOCK, INPUT

PICOJOULES = {Dense: 35.5, Sparse: 33.6, Conv: 24.0}


def deliveries(network, x):
    """Each lowered projection's, counted by pushing one period's recorded spikes through weights of one."""
    lowered = nd.lower(network)
    spikes = nd.simulate(network, x, record=True).spikes
    sent = {name: train.reshape(-1, *train.shape[2:]) for name, train in spikes.items()}
    sent[CLOCK] = np.repeat([lowered.ticks(step) for step in range(lowered.period)], len(spikes["p0"][0]), 0)
    sent[INPUT] = x.reshape(-1, network.encoder.size) if network.encoder.spiking else np.ones_like(x)
    for projection in lowered.projections:
        ones = replace(projection.synapses, weight=1 * (projection.synapses.weight != 0))
        yield projection, ones.apply(sent[projection.source].reshape(-1, ones.shape[1])).sum() / 3


@settings(max_examples=40)
@given(st.sampled_from([staged_network, recurrent_network]), st.integers(0, 2**32))
def test_counts_and_energy_equal_those_of_the_recorded_spikes(kind, seed):
    network = replace(kind(seed), target="loihi1")
    x = inputs(network, 3, seed)
    result, counts = nd.simulate(network, x), dict.fromkeys(("synops", "clock_synops", "input_multiplies"), 0)
    updates = sum(p.size for p in network.populations) * network.period
    energy = 72.8 * updates + 69.3 * result.spikes_per_sample
    for projection, count in deliveries(network, x):
        graded = projection.source == INPUT and kind is staged_network
        counts["input_multiplies" if graded else "clock_synops" if projection.source == CLOCK else "synops"] += count
        energy += count * PICOJOULES[type(projection.synapses)] * (not graded)
    assert {name: getattr(result.cost, name) for name in counts} == pytest.approx(counts)
    assert (result.synops, result.cost.neuron_updates) == pytest.approx((counts["synops"], updates))
    assert result.figures()["energy_joules"] * 1e12 == pytest.approx(energy)


def test_each_spike_of_a_streaming_network_feeds_back_once_and_loihi2_has_no_energy():
    network = nd.convert(small_cnn(), images(32), 8, "streaming")
    result, lowered = (nd.simulate(n, images(4)) for n in (network, nd.lower(network)))
    assert result.cost.feedback_synops == pytest.approx(result.spikes_per_sample)
    assert result.cost == lowered.cost
    assert (result.figures()["energy_joules"], result.figures()["input_multiplied_by"]) == (None, "chip")


def test_float_multiplies_are_the_models_own_and_the_verdict_follows_them():
    cost = nd.simulate(nd.convert(Residual(), images(32), 16), images(4)).cost
    # A 3x3 kernel has 16 x 16 taps inside a padded 6x6 image. Pooling before the head must not inflate its 36 x 3.
    assert cost.float_multiplies == 16 * 16 * (4 + 16 + 16) + 36 * 3
    assert "costs more" in cost.verdict
    assert "costs less" in replace(cost, float_multiplies=10**7).verdict

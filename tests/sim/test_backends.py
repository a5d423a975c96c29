from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import inputs, recurrent_network, staged_network, wild_network

from neurodnn import NeuroDNNError
from neurodnn.ir.coding import Encoder, Readout
from neurodnn.ir.linear import Dense
from neurodnn.ir.network import INPUT, Network, Population, Projection
from neurodnn.ir.neuron import integrate
from neurodnn.sim.cpu import stepped
from neurodnn.sim.cpu.closed import ClosedForm, has_closed_form
from neurodnn.sim.cpu.stepped import Stepped, can_step
from neurodnn.sim.run import run

SEEDS = st.integers(0, 2**32)


def assert_same(got, wanted):
    np.testing.assert_array_equal(got.voltage, wanted.voltage)
    for name, totals in wanted.totals.items():
        np.testing.assert_array_equal(got.totals[name], totals, name)
    for name, train in got.trains.items():
        np.testing.assert_array_equal(train, wanted.trains[name], name)


@settings(max_examples=200)
@given(SEEDS, st.integers(1, 11))
def test_cpu_gives_the_reference_spikes_for_any_neurons(seed, count):
    network = wild_network(seed)
    x = inputs(network, count, seed)
    wanted = run(network, x, "reference", record=True)
    assert_same(run(network, x, "cpu", record=True), wanted)
    assert_same(run(network, x, "cpu"), wanted)


@settings(max_examples=60)
@given(SEEDS, st.integers(1, 11))
def test_cpu_gives_the_reference_spikes_for_input_that_changes(seed, count):
    network = wild_network(seed)
    x = inputs(network, count * network.encoder.duration, seed).reshape(count, -1, *network.encoder.shape)
    assert_same(run(network, x, "cpu", record=True), run(network, x, "reference", record=True))
    encoder = replace(network.encoder, gain=network.encoder.high, time_axis=1)
    whole = [replace(projection, exponent=max(0, projection.exponent)) for projection in network.projections]
    network = replace(network, encoder=encoder, projections=tuple(whole))
    for spikes in (np.float32(x > 0.6), np.floor(3 * x)):
        assert_same(run(network, spikes, "cpu", record=True), run(network, spikes, "reference", record=True))


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([wild_network, staged_network, recurrent_network]))
def test_threads_that_share_a_sample_give_the_same_spikes(seed, make):
    network = make(seed)
    x = np.random.default_rng(seed).integers(0, 2, (2, *network.encoder.sample_shape)).astype(np.float32)
    if can_step(network):
        with patch.object(stepped, "_WAKING", 1):
            got = Stepped(network, False)(network.encoder.encode(x), True, threads=4)
        assert_same(got, run(network, x, "reference", record=True))


@given(st.integers(-(2**29), 2**29))
def test_the_short_forms_of_a_decay_are_the_general_one(value):
    for decays in ((0, 4096), (1, 4095), (4095, 1), (4096, 0)):
        x = np.array([value, value >> 12, value & -4096])
        assert np.array_equal(*(integrate(x, x, 0 * x, 0, d, 2**29 - 1) for d in (decays, np.array(decays))))


@settings(max_examples=100)
@given(SEEDS, st.integers(1, 20))
def test_closed_form_gives_the_stepped_counts(seed, count):
    network = staged_network(seed)
    x = inputs(network, count, seed)
    wanted = run(network, x, "reference", record=True)
    assert has_closed_form(network)
    assert_same(ClosedForm(network)(network.encoder.encode(x)), wanted)
    assert_same(run(network, x, record=True), wanted)


@settings(max_examples=150)
@given(SEEDS, st.sampled_from([254, 4094]), st.integers(0, 9))
def test_default_path_is_exact_when_staged_networks_overflow(seed, largest, exponent):
    network = staged_network(seed, largest, exponent)
    x = inputs(network, 3, seed)
    assert_same(run(network, x), run(network, x, "reference"))


def test_random_networks_do_spike_and_do_overflow():
    networks = [staged_network(seed, 4094, 6) for seed in range(30)]
    refused = [ClosedForm(n)(n.encoder.encode(inputs(n, 3))) is None for n in networks if has_closed_form(n)]
    assert 3 <= sum(refused) < len(refused)
    wild = [run(n, inputs(n, 2), "reference") for n in map(wild_network, range(40))]
    assert sum(np.abs(activity.voltage).max() == 2**23 - 1 for activity in wild) >= 3
    assert sum(any(totals.any() for totals in activity.totals.values()) for activity in wild) >= 20


def one_layer_and_readout(hidden, first, second, readout_start):
    size = len(first)
    encoder = Encoder((first.shape[1],), np.zeros(1), np.ones(1), np.ones(1), 4)
    readout = Population("out", (len(second),), readout_start, 4, window=(readout_start + 4, readout_start + 4))
    projections = Projection(INPUT, "hidden", Dense(first)), Projection("hidden", "out", Dense(second), 6)
    decoding = Readout("out", (len(second),), np.ones(len(second)), np.zeros(len(second)))
    return Network(encoder, (replace(hidden, shape=(size,)), readout), projections, decoding, 4, 8)


def test_closed_form_gives_way_when_only_the_running_sum_saturates():
    # Four spikes of +64,000 each, and a last one of -128,000: the total is in range, but the third step is not.
    hidden = Population("hidden", (2,), 1, 4, bias=np.array([64]), initial=np.array([-256]), window=(1, 5))
    network = one_layer_and_readout(hidden, np.array([[4], [1]]), np.array([[1000, -2000]]), 2)
    x = np.ones((1, 1), np.float32)
    assert run(network, x, "reference").totals["hidden"].tolist() == [4, 1]
    assert ClosedForm(network)(network.encoder.encode(x)) is None
    assert run(network, x).voltage.item() == 2**23 - 1 - 64_000 * 64


def test_closed_form_holds_when_large_excitation_and_inhibition_cancel_on_every_step():
    hidden = Population("hidden", (2,), 1, 4, bias=np.array([64]), initial=np.array([-256]), window=(1, 5))
    network = one_layer_and_readout(hidden, np.array([[4], [4]]), np.array([[1000, -990]]), 2)
    activity = ClosedForm(network)(network.encoder.encode(np.ones((1, 1), np.float32)))
    assert activity.voltage.item() == 4 * 10 * 64 * 64


def test_wide_layers_neither_overflow_their_narrow_sums_nor_need_full_tables():
    hidden = Population("hidden", (1,), 1, 4, bias=np.array([64]), initial=np.array([-256]), window=(1, 5))
    first = np.random.default_rng(0).integers(0, 6, (1500, 1))
    network = one_layer_and_readout(hidden, first, np.full((20, 1500), 30), 2)
    network = replace(network, projections=(network.projections[0], replace(network.projections[1], exponent=0)))
    x = np.ones((2, 1), np.float32)
    assert (run(network, x, stepped=True).voltage == 64 * 30 * first.clip(0, 4).sum()).all()


def test_threads_and_batch_sizes_do_not_change_results():
    network = staged_network(7)
    x = inputs(network, 700)
    whole = run(network, x).voltage
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda at: run(network, x[at : at + 70], stepped=at % 140 == 0).voltage, range(0, 700, 70))
    np.testing.assert_array_equal(np.concatenate(list(parts)), whole)


def test_unknown_backend_lists_the_known_ones():
    network = staged_network(0)
    with pytest.raises(NeuroDNNError, match="auto, cpu, reference"):
        run(network, inputs(network, 1), "gpu")

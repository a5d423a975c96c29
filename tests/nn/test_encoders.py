import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import neurodnn as nd
from neurodnn.nn import bin_events, delta, latency, poisson, rate

EVENT = [("x", np.int16), ("y", np.uint8), ("p", np.int8), ("t", np.uint64)]


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=9), st.integers(1, 40))
def test_rates_are_right_at_every_step(values, steps):
    x = torch.tensor([values])
    spikes = rate(x, steps)
    assert spikes.shape == (steps, *x.shape)
    assert set(spikes.unique().tolist()) <= {0, 1}
    assert (spikes.cumsum(0) - torch.arange(1, steps + 1).view(-1, 1, 1) * x).abs().max() <= 0.5001


def test_poisson_spikes_have_their_probability_and_follow_the_generator():
    x = np.array([[0, 51, 255]], np.uint8)
    first, second = (poisson(x, 4000, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, second)
    assert first.mean(0)[0].tolist() == [0, pytest.approx(0.2, abs=0.02), 1]


def test_larger_values_spike_earlier_and_zero_never():
    assert latency([[1, 0.5, 0.01, 0]], 5)[:, 0].nonzero().tolist() == [[0, 0], [2, 1], [4, 2]]


@given(st.lists(st.floats(-0.25, 0.25), min_size=1, max_size=50))
def test_delta_spikes_rebuild_a_slow_signal(changes):
    signal = torch.tensor(changes).cumsum(0)[:, None]
    assert (signal[0] + delta(signal, 0.25).cumsum(0) * 0.25 - signal).abs().max() <= 0.2501


def test_events_are_counted_by_step_polarity_row_and_column():
    start = 2**60
    events = np.array([(3, 1, 1, start + 90), (0, 0, -1, start), (0, 0, -1, start + 1), (2, 1, 1, start + 40)], EVENT)
    frames = bin_events(events, (4, 2, 2), 3)
    assert frames.shape == (3, 2, 2, 4)
    assert frames.nonzero().tolist() == [[0, 0, 0, 0], [1, 1, 1, 2], [2, 1, 1, 3]]
    assert frames[0, 0, 0, 0] == 2
    assert bin_events(events, (4, 2, 1), 5, window=10).sum((1, 2, 3)).tolist() == [2, 0, 0, 0, 1]
    assert bin_events([events, events[:0]], (4, 2, 2), 3).sum((0, 2, 3, 4)).tolist() == [4, 0]
    assert bin_events(events[["x", "t"]], (4, 1, 1), 3).shape == (3, 1, 4)


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 3, st.integers(0, 2**40)), max_size=30), st.integers(1, 9))
def test_binning_loses_no_event(events, steps):
    assert bin_events(np.array(events, EVENT), (2, 2, 2), steps).sum() == len(events)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: rate(torch.tensor([2.0]), 4), "from 0 to 1"),
        (lambda: poisson([np.nan], 4), "NaN"),
        (lambda: latency([0.5], 0), "whole number"),
        (lambda: rate([0.5] * 9, 10**9), "fewer samples"),
        (lambda: delta(torch.ones(3, 2), 0), "above 0"),
        (lambda: delta(torch.ones(3, 2), [1, 2, 3]), "broadcasts"),
        (lambda: bin_events(np.zeros((5, 4)), (2, 2, 2), 3), "structured"),
        (lambda: bin_events(np.array([(2, 0, 0, 0)], EVENT), (2, 2, 2), 3), "x lies outside"),
        (lambda: bin_events(np.zeros(1, EVENT), (2, 2), 3), "polarities"),
        (lambda: bin_events(np.zeros(1, EVENT), (10**5, 10**5, 2), 3), "GB"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(nd.NeuroDNNError, match=words):
        mistake()

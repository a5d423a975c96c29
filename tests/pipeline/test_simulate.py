import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import Residual, images, small_cnn
from torch.utils.data import DataLoader, TensorDataset

import neurodnn as nd
from neurodnn.data.split import Split, array_split


@pytest.fixture(scope="module")
def network():
    return nd.convert(small_cnn(), images(128), steps=8)


def test_every_form_of_data_gives_the_same_result(network):
    x = images(50)
    y = nd.simulate(network, x).output.argmax(1)
    y[:10] = (y[:10] + 1) % 3
    dataset = TensorDataset(torch.tensor(x), torch.tensor(y))
    forms = (x, y), (torch.tensor(x).double(), np.eye(3)[y]), (x[:, 0], y[:, None]), dataset, DataLoader(dataset, 7)
    assert [nd.simulate(network, data).accuracy for data in forms] == [0.8] * len(forms)


def test_recorded_spikes_lie_in_their_windows_and_explain_the_counts():
    network = nd.convert(Residual(), images(64), steps=4)
    result = nd.simulate(network, images(5), record=True)
    deliveries = 0
    for population in network.populations:
        spikes = result.spikes[population.name]
        assert spikes.shape == (result.latency, 5, *population.shape)
        assert set(np.nonzero(spikes)[0]) <= set(population.firing)
        for projection in (p for p in network.projections if p.source == population.name):
            live = projection.synapses.unrolled().matrix().toarray() != 0
            deliveries += (live @ spikes.sum((0, 1)).ravel()).sum()
    assert result.synops == deliveries / 5 > 0
    assert 0 < result.overhead_synops <= 4 * sum(population.size for population in network.populations)


def test_memory_does_not_grow_with_the_number_of_samples(network):
    def peak(count):
        tracemalloc.start()
        output = nd.simulate(network, Split(count, lambda indices: (images(len(indices)), None)), stepped=True).output
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used - 12 * output.nbytes

    peak(10)
    assert peak(480_000) < 1.3 * peak(120_000)


def test_class_names_decide_the_labels_when_the_data_lacks_some_classes(network):
    named, x = replace(network, classes=("ant", "bee", "cat")), images(20)
    best = named.classes[nd.simulate(named, x[:1]).output.argmax()]
    assert nd.simulate(named, array_split(x[:1], [0], (best,))).accuracy == 1
    with pytest.raises(nd.NeuroDNNError, match="cannot be matched"):
        nd.simulate(named, array_split(x[:2], [0, 1], ("ant", "dog")))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (images(4) * 255, "far outside the calibrated"),
        (images(4)[..., :5], r"shape \(1, 6, 6\)"),
        (images(4) * np.inf, "NaN or infinite"),
        ((images(4), [0, 1, 2, 3]), "labels run from 0 to 3"),
        (images(0), "no samples"),
    ],
)
def test_bad_data_is_named(network, data, message):
    with pytest.raises(nd.NeuroDNNError, match=message):
        nd.simulate(network, data)


def test_a_recording_too_large_for_memory_is_refused_at_once(network):
    with pytest.raises(nd.NeuroDNNError, match="samples or fewer"):
        nd.simulate(network, Split(10**8, lambda indices: (images(len(indices)), None)), record=True)


def test_a_saved_network_simulates_and_exports_without_torch(network, tmp_path):
    network.save(tmp_path / "n.snn")
    code = (
        "import sys, numpy, neurodnn as nd; n = nd.load('n.snn'); nd.simulate(n, numpy.ones((2, 1, 6, 6))).figures();"
        "nd.export(n, 'out'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

import io

import numpy as np
import pytest
import torch
from networks import inputs, recurrent_network

import neurodnn as nd
from neurodnn.nn import LIF, plot_raster, plot_voltages


def test_a_layers_spikes_and_voltages_are_drawn():
    layer, x = LIF(learn_decay=True), torch.rand(9, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    ticks = plot_raster(layer(x), sample=1).axes[0].collections[0].get_offsets()
    assert ticks.tolist() == layer(x)[:, 1].flatten(1).nonzero().tolist()
    (line,) = plot_voltages(layer.voltages(x), neurons=[5]).axes[0].lines
    assert np.array_equal(line.get_ydata(), layer.voltages(x)[:, 0, 1, 1].detach())


def test_a_recording_has_a_panel_for_each_population():
    network = recurrent_network(0)
    result = nd.simulate(network, inputs(network, 2), record=True)
    for figure in (plot_raster(result.spikes), plot_voltages(result.voltages)):
        assert [panel.get_title("left") for panel in figure.axes] == ["p0", "p1", "out"]
        figure.savefig(io.BytesIO())
    plot_raster({r"$\unknown$": result.spikes["p0"]}).savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("arguments", "words"), [((None,), "record=True"), ((np.ones(3),), "time, N"), ((np.ones((3, 2)), 2), "no sample")]
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(nd.NeuroDNNError, match=words):
        plot_raster(*arguments)

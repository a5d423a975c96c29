import pytest
import torch

from neurodnn.training.initialise import initialise
from neurodnn.training.probe import features, layers, watching


@pytest.mark.parametrize(
    ("method", "activation", "variance"),
    [
        ("uniform", "relu", 0.2**2 / 3),
        ("gaussian", "relu", 0.2**2),
        ("xavier", "relu", 2 / (64 + 1024)),
        ("msra", "relu", 2 / 64),
        ("msra", "prelu", 2 / 64 / (1 + 0.25**2)),
    ],
)
def test_each_method_draws_weights_of_its_variance(mlp, method, activation, variance):
    model = mlp(width=1024, depth=1, activation=activation)
    initialise(model, method, torch.randn(4, 64), 0.2)
    assert model[1].weight.var().item() == pytest.approx(variance, rel=0.02)
    assert (model[1].weight.abs().max() < 1.8 * variance**0.5) == (method in ("uniform", "xavier"))
    assert not model[1].bias.any()


def test_signals_survive_twenty_relu_layers_with_msra_and_fade_with_xavier(mlp):
    def last_size(method):
        model, x = mlp(width=128, depth=20), torch.randn(64, 64)
        initialise(model, method, x, 0.05)
        return list(features(model, x).values())[-1].square().mean().sqrt()

    assert last_size("xavier") < 0.01 < 0.2 < last_size("msra") < 5


@pytest.mark.parametrize("activation", ["relu", "tanh", "maxout"])
def test_lsuv_gives_every_layer_unit_variance_whatever_the_inputs_scale(mlp, activation):
    model, x, spreads = mlp(depth=8, activation=activation), 50 * torch.rand(64, 64), []
    initialise(model, "lsuv", x, 0.05)
    with watching(layers(model), lambda _, __, output: spreads.append(output.std().item())):
        model(x)
    assert spreads == pytest.approx([1] * len(layers(model)), abs=1e-3)

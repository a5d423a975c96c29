import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from neurodnn.data.split import Data, array_split
from neurodnn.errors import NeuroDNNError
from neurodnn.training.builders import Residual, build
from neurodnn.training.dead import dead_units
from neurodnn.training.loop import fit
from neurodnn.training.settings import Architecture, Training


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.sampled_from(["auto", "mlp", "vgg", "resnet"]),
    st.tuples(st.integers(1, 3), st.lists(st.integers(8, 13), min_size=1, max_size=2)),
    st.fixed_dictionaries({name: st.integers(1, 3) for name in ("width", "depth", "stages", "dense")}),
    st.booleans(),
)
def test_every_architecture_maps_its_samples_to_its_outputs(kind, shape, sizes, batch_norm):
    shape = shape[0], *shape[1]
    model = build(Architecture(kind=kind, batch_norm=batch_norm, dropout=0.1, **sizes), shape, 7)
    assert model(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("kind", ["vgg", "resnet"])
def test_the_convolutional_models_learn(digits, kind):
    model = build(Architecture(kind=kind, width=8, depth=1), (1, 8, 8), 10)
    assert fit(model, digits, Training(epochs=8, learning_rate=0.02)).score.accuracy > 0.85


def test_a_residual_block_with_a_silent_body_passes_its_input_on():
    block = next(part for part in build(Architecture(kind="resnet"), (1, 8, 8), 10) if isinstance(part, Residual))
    nn.init.zeros_(block.body[-1].weight)
    x = torch.rand(2, 16, 8, 8)
    assert torch.equal(block(x), x)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "prelu", "rrelu", "elu", "maxout", "sigmoid", "tanh"])
def test_each_activation_solves_exclusive_or(activation):
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 16, np.float32)
    model = build(Architecture(depth=1, width=16, activation=activation, batch_norm=False), (2,), 2)
    result = fit(
        model,
        Data(array_split(x, x[:, 0] != x[:, 1])),
        Training(epochs=80, batch_size=16, learning_rate=0.1, validation=0),
    )
    assert result.model(torch.tensor(x[:4])).argmax(1).tolist() == [0, 1, 1, 0]


def test_batch_norm_lets_a_deep_sigmoid_network_learn(mlp, digits):
    without, normed = (
        fit(mlp(depth=5, activation="sigmoid", batch_norm=on), digits, Training(epochs=12, learning_rate=0.01)).score
        for on in (False, True)
    )
    assert normed.accuracy > without.accuracy + 0.3


def test_dropout_resists_memorising_random_labels(mlp):
    random = np.random.default_rng(0)
    noise = Data(array_split(random.normal(size=(200, 64)), random.integers(10, size=200)))
    plain, dropped = (
        fit(mlp(dropout=share), noise, Training(epochs=25, learning_rate=0.02, validation=0.4)).history[-1]
        for share in (0, 0.6)
    )
    assert dropped.validation_loss < 0.7 * plain.validation_loss


def test_dead_units_are_counted_for_relu_and_not_for_leaky_relu(mlp):
    def shares(activation):
        model = mlp(activation=activation)
        model[1].bias.data = torch.tensor([-100.0] * 8 + [100.0] * 24)
        return dead_units(model, torch.rand(150, 64))

    assert shares("relu")["1"] == 0.25
    assert shares("leaky_relu") == {"1": 0, "3": 0}


@pytest.mark.parametrize(
    ("choices", "shape", "message"),
    [
        ({"kind": "vgg"}, (64,), "takes samples"),
        ({"stages": 4}, (1, 8, 8), "cannot be halved 4 times"),
        ({"kind": "resnet", "activation": "maxout"}, (1, 8, 8), "maxout"),
    ],
)
def test_impossible_architectures_are_refused(choices, shape, message):
    with pytest.raises(NeuroDNNError, match=message):
        build(Architecture(**choices), shape, 10)

import numpy as np
import pytest
import torch

from neurodnn.data.split import Data, array_split
from neurodnn.training.builders import build
from neurodnn.training.normalise import Standardise, measure
from neurodnn.training.pretrain import pretrain
from neurodnn.training.settings import Architecture, Training
from neurodnn.training.teach import teach


def test_normalisation_standardises_each_channel_and_spares_constant_ones():
    x = np.random.default_rng(0).normal([[1e4], [-3], [0.1]], [[2], [0.01], [0]], (50, 3, 20)).astype(np.float32)
    standard = measure(array_split(x))(torch.tensor(x))
    assert standard.mean((0, 2)).tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    assert standard.std((0, 2)).tolist() == pytest.approx([1, 1, 0], abs=1e-3)


def test_normalisation_rescues_badly_scaled_inputs_and_is_added_once(mlp, digits):
    x, y = digits.train
    data, quick = Data(array_split(x + 300, y)), Training(epochs=8, learning_rate=0.01, normalise=True)
    result = teach(mlp(), data, quick)
    assert (
        result.score.accuracy > 0.85 > 0.4 > teach(mlp(), data, Training(epochs=8, learning_rate=0.01)).score.accuracy
    )
    assert sum(isinstance(module, Standardise) for module in teach(result.model, data, quick).model.modules()) == 1


@pytest.mark.parametrize("method", ["supervised", "autoencoder"])
def test_pretraining_lets_a_deep_sigmoid_network_learn(mlp, digits, method):
    common = {"epochs": 6, "batch_size": 32, "learning_rate": 0.02, "pretrain_epochs": 6}
    plain, pretrained = (
        teach(mlp(depth=5, activation="sigmoid"), digits, Training(**common, pretrain=choice)).score.accuracy
        for choice in (None, method)
    )
    assert pretrained > plain + 0.25


@pytest.mark.parametrize("method", ["supervised", "autoencoder"])
def test_pretraining_moves_every_hidden_layer_and_resumes_to_the_same_weights(digits, tmp_path, method):
    def make():
        torch.manual_seed(0)
        return build(Architecture(kind="resnet", width=4, depth=1, stages=1), (1, 8, 8), 10)

    start, first, again = make(), make(), make()
    for model in (first, again):
        torch.manual_seed(0)
        pretrain(model, digits, Training(pretrain=method, pretrain_epochs=1), torch.rand(2, 1, 8, 8), tmp_path)
    unmoved = [name for name, p in first.named_parameters() if torch.equal(p, start.get_parameter(name))]
    assert unmoved == ["6.weight", "6.bias"]
    assert all(map(torch.equal, first.state_dict().values(), again.state_dict().values()))
    assert all(parameter.requires_grad for parameter in first.parameters())

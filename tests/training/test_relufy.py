import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from neurodnn.training.relufy import Relufying, with_relu
from neurodnn.training.settings import Training
from neurodnn.training.teach import teach


class Spelled(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.last, self.activation = nn.Linear(64, 32), nn.Linear(32, 10), activation

    def forward(self, x):
        return self.last(self.activation(self.first(x.view(len(x), -1))))


def in_place(x):
    x.tanh_()
    return x


def operations(model):
    graph = torch.export.export(model, (torch.rand(2, 1, 8, 8),)).run_decompositions({}).graph
    return {node.target.__name__.split(".")[0] for node in graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("activation", ["leaky_relu", "prelu", "rrelu", "elu", "maxout", "sigmoid", "tanh"])
def test_each_activation_becomes_relu_and_keeps_its_accuracy(mlp, digits, accuracy, activation):
    trained = teach(mlp(activation=activation), digits, Training(epochs=12, learning_rate=0.02)).model
    result = teach(trained, digits, Training(epochs=10, learning_rate=0.01, relufy=True))
    assert {type(module) for module in result.model.modules()} == {nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU}
    assert accuracy(result.model) > 0.9


def test_annealing_starts_at_the_models_own_outputs_and_ends_at_relus(mlp):
    model, x = mlp(depth=1, activation="tanh"), torch.rand(5, 64)
    start, end = model(x), with_relu(copy.deepcopy(model), x)(x)
    annealed = Relufying(model, x)
    for progress, expected in ((0, start), (0.25, (start + end) / 2), (0.5, end)):
        annealed.anneal(progress)
        torch.testing.assert_close(annealed(x), expected)
        assert annealed.settled == (progress == 0.5)


@pytest.mark.parametrize(
    "activation",
    [functional.elu, torch.sigmoid, in_place, lambda x: functional.leaky_relu(x, 0.2, True), nn.ELU(inplace=True)],
)
def test_every_spelling_trains_and_then_traces_to_plain_relu(digits, accuracy, activation):
    model = teach(Spelled(activation), digits, Training(epochs=6, learning_rate=0.02, relufy=True)).model
    assert operations(model) == {"view", "linear", "relu"}
    assert accuracy(model) > 0.8


def test_a_final_sigmoid_stays_even_when_its_module_is_shared():
    sigmoid, x = nn.Sigmoid(), torch.randn(5, 4)
    first, last = nn.Linear(4, 4), nn.Linear(4, 1)
    assert torch.equal(with_relu(nn.Sequential(first, sigmoid, last, sigmoid), x)(x), last(first(x).relu()).sigmoid())

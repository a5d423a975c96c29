import numpy as np
import pytest
import torch

from neurodnn.data.load import load_data
from neurodnn.data.split import Data
from neurodnn.training.builders import build
from neurodnn.training.settings import Architecture


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    """Few enough samples to train in a fraction of a second, and no test split."""
    return Data(load_data("digits").train.subset(np.arange(600)))


@pytest.fixture
def mlp():
    """Makes the same small model for the digits on every call."""

    def make(**choices):
        torch.manual_seed(0)
        return build(Architecture(**{"kind": "mlp", "width": 32, "batch_norm": False} | choices), (1, 8, 8), 10)

    return make


@pytest.fixture
def accuracy(digits):
    x, y = digits.train
    return lambda model: (model(torch.tensor(x)).argmax(1).numpy() == y).mean()

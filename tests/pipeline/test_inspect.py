import json
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import wild_network
from torch import nn
from typer.testing import CliRunner

import neurodnn as nd
from neurodnn.cli import app

SOURCE = """
from torch import nn

class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.norm = nn.Conv2d(1, 2, 3), nn.GELU(), nn.GroupNorm(1, 2)

    def forward(self, x):
        x = self.act(self.conv(x))
        return self.norm(x)

def plain():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 10))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *arguments])


def test_obstacles_come_all_at_once_with_status_1():
    result = inspect("model.py:Smooth", "--shape", "1,8,8", "--json")
    smooth, norm = json.loads(result.stdout)["obstacles"]
    assert result.exit_code == 1
    assert smooth.startswith("act [GELU] (model.py:10)")
    assert norm.startswith("norm [GroupNorm] (model.py:11)")
    assert smooth in inspect("model.py:Smooth", "--shape", "1x8x8").stdout


def test_an_untrained_model_shows_its_populations():
    result = inspect("model.py:plain", "--data", "digits", "--json")
    rows = [(row["kind"], row["shape"]) for row in json.loads(result.stdout)["populations"]]
    assert (result.exit_code, rows) == (0, [("relu", [2, 6, 6]), ("max-pool", [2, 3, 3]), ("read-out", [10])])
    assert "2x6x6" in inspect("model.py:plain", "--shape", "1,8,8").stdout


def test_a_network_shows_its_timing_sparsity_and_ledger():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].weight.data[:, :2] = 0
    network = nd.convert(model, np.random.default_rng(0).random((64, 4)), steps=16)
    network.save("net.snn")
    figures = json.loads(inspect("net.snn", "--json").stdout)
    assert (figures["steps"], figures["latency"], figures["period"]) == (16, network.latency, network.period)
    assert figures["spiking"] == network.ledger["stages"]["spiking"]
    assert figures["populations"][0]["sparsity"] >= 0.5
    assert "saturation" in inspect("net.snn").stdout


@pytest.mark.parametrize(
    ("limit", "status", "text"),
    [
        ("core_neurons = 3", 0, "An estimate"),
        ("core_input_axons = 1", 1, "input axons on one core"),
        ("core_neurons = 1\ncores_per_chip = 4\nmax_chips = 2", 1, "needs 3 chips"),
    ],
)
def test_a_network_that_cannot_be_mapped_has_status_1(limit, status, text):
    Path("chip.toml").write_text(f'base = "loihi1"\n{limit}')
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    nd.convert(model, np.random.default_rng(0).random((64, 4)), steps=16, target="chip.toml").save("net.snn")
    result, figures = inspect("net.snn"), json.loads(inspect("net.snn", "--json").stdout)
    assert (result.exit_code, figures["fits"]) == (status, not status)
    assert text in result.stdout
    assert figures["cores"] == sum(row["cores"] for row in figures["placements"])


def test_a_network_outside_its_targets_integers_has_status_1():
    wild_network(3).save("net.snn")
    result = inspect("net.snn")
    assert result.exit_code == 1
    assert "does not fit loihi2" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.py:plain"], "Give --data, or --shape"),
        (["model.py:plain", "--shape", "1,0"], "--shape is"),
        (["model.py:plain", "--shape", "3,8,8"], "fails on samples"),
        (["model.onnx", "--weights", "w.pt"], "holds its own weights"),
        (["missing.snn"], "missing.snn"),
    ],
)
def test_bad_input_has_status_2(arguments, message):
    result = inspect(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr

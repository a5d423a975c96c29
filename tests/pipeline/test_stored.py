"""Files that version 1 wrote. Every later release must open them with the same results, so never write them again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from commands import neurodnn
from damage import read_parts, write_parts

import neurodnn as nd
from neurodnn.files import claim_folder
from neurodnn.pipeline.models import open_model
from neurodnn.training.checkpoints import State

STORED = Path(__file__).parent / "stored" / "v1"
RESULTS = json.loads((STORED / "results.json").read_text())
X = nd.load_data(STORED / "points.csv").train.read(np.arange(3)).x


def outputs(folder):
    return open_model(str(folder)).module(torch.tensor(X)).detach()


def test_a_model_gives_its_recorded_outputs():
    np.testing.assert_allclose(outputs(STORED), RESULTS["model"], rtol=1e-5)


def test_a_quantised_model_converts_to_its_recorded_network(tmp_path):
    neurodnn("convert", STORED, "--data", STORED / "points.csv", "-o", tmp_path / "n.snn")
    np.testing.assert_allclose(nd.simulate(nd.load(tmp_path / "n.snn"), X).output, RESULTS["quantised"], rtol=1e-5)


def test_one_changed_bit_of_a_weight_is_noticed(tmp_path):
    content = bytearray((STORED / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (tmp_path / "model.safetensors").write_bytes(content)
    assert "has changed" in neurodnn("inspect", tmp_path, status=2)["error"]


def test_moments_of_another_shape_never_reach_the_optimiser(tmp_path):
    parts = read_parts(STORED / "checkpoint.safetensors")
    del parts["header"]["checksum"]
    parts["arrays"]["0/exp_avg"] = np.zeros(1, np.float32)
    claim_folder(tmp_path, ["checkpoint.safetensors"])
    write_parts(tmp_path / "checkpoint.safetensors", parts)
    assert "damaged" in neurodnn("train", STORED / "recipe.toml", "-o", tmp_path, status=2)["error"]


def test_a_checkpoint_from_halfway_resumes_to_the_recorded_model(tmp_path, monkeypatch):
    claim_folder(tmp_path, ["checkpoint.safetensors"])
    shutil.copy(STORED / "checkpoint.safetensors", tmp_path)
    epochs = []
    monkeypatch.setattr(State, "save", lambda state, *_: epochs.append(len(state.position.history)))
    neurodnn("train", STORED / "recipe.toml", "-o", tmp_path)
    assert epochs[:2] == [3, 4]
    losses = [float(row["loss"]) for row in csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())]
    np.testing.assert_allclose(losses, RESULTS["losses"], rtol=1e-3)
    # Adam magnifies rounding in a bias that batch norm cancels, and machines round differently.
    np.testing.assert_allclose(outputs(tmp_path), RESULTS["model"], atol=0.1)

import signal
import subprocess
import sys

import pytest
from commands import neurodnn
from safetensors.torch import load_file
from torch import testing

SMALL = ["--set", "model.kind=mlp", "--set", "model.width=16", "--epochs", "1"]

# Kills its process at the step that the environment names.
MORTAL = """
import os, signal
from torch import nn

class Net(nn.Sequential):
    steps = 0

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ELU(), nn.Dropout(), nn.Linear(16, 10))

    def forward(self, x):
        self.steps += self.training
        if str(self.steps) == os.environ.get("LAST_STEP"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)
"""


def test_options_override_the_recipe(tmp_path):
    (tmp_path / "r.toml").write_text('[model]\nkind = "vgg"\ndepth = 3\n[train]\nepochs = 50\nlearning_rate = 0.02')
    found = neurodnn("train", tmp_path / "r.toml", "-o", tmp_path / "run", *SMALL)
    assert (found["epochs"], found["samples"], list(found["dead_units"])) == (1, 359, ["1", "4", "7"])
    assert found["accuracy"] > 0.5


def test_a_killed_run_resumes_to_the_uninterrupted_result(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(MORTAL)
    command = ["--model", f"{tmp_path}/net.py:Net", "--epochs", "4", "--relufy", "--set", "train.checkpoint_seconds=0"]
    with monkeypatch.context() as patch:
        patch.setenv("LAST_STEP", "40")
        script = "import typer; from neurodnn.cli.training import train; typer.run(train)"
        killed = subprocess.run([sys.executable, "-c", script, *command, "-o", tmp_path / "parts"], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert len((tmp_path / "parts" / "metrics.csv").read_text().splitlines()) == 2
    for name in ("parts", "whole"):
        neurodnn("train", *command, "-o", tmp_path / name)
    parts, whole = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("parts", "whole"))
    testing.assert_close(parts, whole, rtol=0, atol=0)


def test_search_names_its_best_trial(tmp_path):
    found = neurodnn("search", "-o", tmp_path, "--trials", "2", *SMALL)
    assert found["trials"] == 2
    assert set(found["best"]) == {"train.learning_rate", "train.l2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epochs=3"], "Did you mean train.epochs?"),
        (["--set", "train.l2"], "KEY=VALUE"),
        (["--epochs", "0"], "greater than 0"),
        (["--data", "nowhere"], "There is no data"),
        (["--set", "train.device=cuda", "--set", "train.devices=999"], "999 GPUs"),
    ],
)
def test_bad_input_exits_with_status_two_and_writes_nothing(tmp_path, arguments, message):
    assert message in neurodnn("train", "-o", tmp_path, *arguments, status=2)["error"]
    assert not any(tmp_path.iterdir())

"""A failed write loses nothing, and says why."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from commands import neurodnn
from exported import plain_network
from networks import inputs

import neurodnn as nd

SMALL = "--set model.kind=mlp --set model.width=8 --epochs 1"
WRITERS = [
    *(f"export n.snn --format {format} -o out" for format in ("lava", "netx", "nir", "snntorch")),
    "report n.snn --data d.npy -o out/page.html",
    f"train {SMALL} -o out",
]


@pytest.fixture(autouse=True)
def _network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain_network(0).save("n.snn")
    np.save("d.npy", inputs(plain_network(0), 2))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def room_for(size):
    """The system refuses to let any file grow past `size`, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_leaves_the_earlier_files(command):
    neurodnn(*command.split())
    before = everything()
    for size in (0, 2000, 7000):
        with room_for(size // 10 if command.startswith("train") else size):
            error = neurodnn(*command.split(), status=2)["error"]
        assert "Cannot write" in error and "too large" in error
        assert everything() == before


def test_a_search_on_a_full_disk_resumes_once_there_is_room():
    command = f"search {SMALL} --trials 2 -o out".split()
    for size in (200, 2500):
        with room_for(size):
            assert "Cannot write" in neurodnn(*command, status=2)["error"]
    figures = neurodnn(*command)
    assert figures["best"] and figures["trials"] + figures["failed"] == 2


def test_ctrl_c_leaves_the_earlier_files(monkeypatch):
    neurodnn("export", "n.snn", "-o", "out")
    plain_network(1).save("n.snn")
    before = everything()
    monkeypatch.setattr(np, "savez_compressed", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
    assert "Interrupted" in neurodnn("export", "n.snn", "-o", "out", status=130)["error"]
    assert everything() == before


def test_a_kill_while_writing_leaves_the_earlier_file():
    before = Path("n.snn").read_bytes()
    code = (
        "import resource, signal, neurodnn as nd; network = nd.load('n.snn');"
        "signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); network.save('n.snn')"
    )
    assert subprocess.run([sys.executable, "-B", "-c", code]).returncode == -signal.SIGKILL
    assert Path("n.snn").read_bytes() == before


@pytest.mark.parametrize("verb", ["export n.snn", "report n.snn --data d.npy", "convert m.onnx", "train", "search"])
@pytest.mark.parametrize("output", ["d.npy", "d.npy/inner", "pipe", "x" * 300], ids=lambda name: name[:12])
def test_no_verb_writes_over_what_is_not_its_own(verb, output):
    os.mkfifo("pipe")
    before = everything()
    neurodnn(*verb.split(), "-o", output, status=2)
    assert everything() == before and Path("pipe").is_fifo()


def test_a_network_is_not_saved_in_place_of_a_device():
    os.mkfifo("pipe")
    with pytest.raises(nd.NeuroDNNError, match="Choose another name"):
        plain_network(0).save("pipe")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    plain_network(0).save("~/n.snn")
    nd.export(nd.load("~/n.snn"), "~/out")
    assert {path.name for path in Path("home").iterdir()} == {"n.snn", "out"}

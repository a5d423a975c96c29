import subprocess
import sys

import h5py
import nir
import numpy as np
import pytest
from exported import plain_network

import neurodnn as nd


def test_files_are_known_by_their_contents_and_open_without_torch(tmp_path):
    for format, name in (("netx", "network.net"), ("nir", "network.nir")):
        nd.export(plain_network(0), tmp_path / format, format)
        (tmp_path / format / name).rename(tmp_path / f"{format}.bin")
    code = (
        "import sys, neurodnn as nd; n = nd.load('netx.bin'); assert repr(n) == repr(nd.load('nir.bin'));"
        "[nd.export(n, f, f) for f in ('netx', 'nir', 'norse')]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_float_graph_is_sent_to_convert(tmp_path):
    nir.write(tmp_path / "g.nir", nir.NIRGraph.from_list(nir.Linear(np.ones((2, 2)))))
    with pytest.raises(nd.NeuroDNNError, match=r"from_nir.*--dt"):
        nd.load(tmp_path / "g.nir")


def test_a_network_keeps_the_steps_that_it_was_made_for(tmp_path):
    nd.export(plain_network(0), tmp_path, "netx")
    with pytest.raises(nd.NeuroDNNError, match="was made for"):
        nd.load(tmp_path / "network.net", steps=100)


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda file: None, "neither NetX nor NIR"),
        (lambda file: file.create_dataset("layer", (1 << 20, 1 << 20), "f4", chunks=(8, 8)), "over 2 GB"),
        (lambda file: file.update(layer=h5py.ExternalLink("other.h5", "/")), "is a link"),
        (lambda file: file.update(layer=file), "Cannot read"),
        (lambda file: file.update(layer=3, neurodnn=4), "was changed"),
    ],
)
def test_other_hdf5_files_are_refused(tmp_path, fill, message):
    with h5py.File(tmp_path / "x.net", "w") as file:
        fill(file)
    with pytest.raises(nd.NeuroDNNError, match=message):
        nd.load(tmp_path / "x.net")


@pytest.mark.parametrize("size", [0, 8, 3000])
def test_a_truncated_file_is_refused(tmp_path, size):
    nd.export(plain_network(0), tmp_path, "netx")
    (path := tmp_path / "network.net").write_bytes(path.read_bytes()[:size])
    with pytest.raises(nd.NeuroDNNError, match="whole"):
        nd.load(path)

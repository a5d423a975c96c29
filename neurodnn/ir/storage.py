"""The .snn file: safetensors arrays, with the structure as JSON in the header. See docs/formats.md."""

import json
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike, as_path, replacing, writing
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.ir.records import DAMAGE, describe, rebuild

FORMAT, VERSION = "neurodnn-network", 1


def save(network: Network, path: PathLike) -> None:
    check_replaceable(path := as_path(path))
    arrays: dict[str, Array] = {}
    header = {"format": FORMAT, "version": str(VERSION), "network": json.dumps(describe(network, "network", arrays))}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, header))


def load(path: PathLike) -> Network:
    """Read a network that `Network.save` wrote."""
    header = _header(path := as_path(path))
    try:
        if int(header["version"]) > VERSION:
            raise NeuroDNNError(f"It has format version {header['version']}, above {VERSION}. Upgrade NeuroDNN.")
        network = rebuild(json.loads(header["network"]), safetensors.numpy.load_file(path))
        if not isinstance(network, Network):
            raise TypeError("it describes no network")
    except NeuroDNNError as error:
        raise NeuroDNNError(f"Cannot load {path}. {error}") from error
    except (*DAMAGE, SafetensorError) as error:
        raise NeuroDNNError(f"{path} is damaged ({error!r}). Convert the model again.") from error
    return network


def check_replaceable(path: Path) -> None:
    """Refuse to save over anything but an earlier network or an empty file."""
    with writing(path):
        taken = path.exists() and (path.stat().st_size > 0 or not path.is_file())
    if taken:
        try:
            _header(path)
        except NeuroDNNError as error:
            raise NeuroDNNError(f"{path} exists and is not a network. Choose another name.") from error


def _header(path: Path) -> dict[str, str]:
    try:
        if not path.is_file():
            raise NeuroDNNError(f"There is no network file at {path}. `neurodnn convert` writes one.")
        # safetensors would call a file that may not be read missing.
        with path.open("rb"), safe_open(path, "numpy") as file:
            header: dict[str, str] = file.metadata() or {}
    except OSError as error:
        raise NeuroDNNError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error
    except SafetensorError as error:
        raise NeuroDNNError(f"{path} is not a whole network file ({error}). `neurodnn convert` writes one.") from error
    if header.get("format") != FORMAT:
        raise NeuroDNNError(f"{path} holds tensors but no spiking network. `neurodnn convert` writes one.")
    return header

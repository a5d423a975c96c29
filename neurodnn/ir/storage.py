"""The .snn file: safetensors arrays, with the structure as JSON in the header. See docs/formats.md."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike, replacing
from neurodnn.ir.coding import Encoder, Readout
from neurodnn.ir.linear import Array, Conv, Dense, Sparse
from neurodnn.ir.network import Network, Population, Projection

FORMAT, VERSION = "neurodnn-network", 1

_TYPES = {kind.__name__: kind for kind in (Network, Population, Projection, Encoder, Readout, Conv, Dense, Sparse)}


def save(network: Network, path: PathLike) -> None:
    check_replaceable(path := Path(path))
    arrays: dict[str, Array] = {}
    header = {"format": FORMAT, "version": str(VERSION), "network": json.dumps(_describe(network, "network", arrays))}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, header))


def load(path: PathLike) -> Network:
    """Read a network that `Network.save` wrote."""
    header = _header(path := Path(path))
    try:
        if int(header["version"]) > VERSION:
            raise NeuroDNNError(f"It has format version {header['version']}, above {VERSION}. Upgrade NeuroDNN.")
        network = _build(json.loads(header["network"]), safetensors.numpy.load_file(path))
        if not isinstance(network, Network):
            raise TypeError("it describes no network")
    except NeuroDNNError as error:
        raise NeuroDNNError(f"Cannot load {path}. {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SafetensorError) as error:
        raise NeuroDNNError(f"{path} is damaged ({error!r}). Convert the model again.") from error
    return network


def check_replaceable(path: Path) -> None:
    """Refuse to save over anything but an earlier network or an empty file."""
    if path.is_dir() or (path.exists() and path.stat().st_size):
        try:
            _header(path)
        except NeuroDNNError as error:
            raise NeuroDNNError(f"{path} exists and is not a network. Choose another name.") from error


def _header(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise NeuroDNNError(f"There is no network file at {path}. `neurodnn convert` writes one.")
    try:
        with safe_open(path, "numpy") as file:
            header: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise NeuroDNNError(f"{path} is not a whole network file ({error}). `neurodnn convert` writes one.") from error
    if header.get("format") != FORMAT:
        raise NeuroDNNError(f"{path} holds tensors but no spiking network. `neurodnn convert` writes one.")
    return header


def _describe(value: Any, key: str, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[key] = value
        return {"type": "array", "key": key}
    if is_dataclass(value):
        described = {f.name: _describe(getattr(value, f.name), f"{key}.{f.name}", arrays) for f in fields(value)}
        return {"type": type(value).__name__, **described}
    if isinstance(value, tuple | list):
        return [_describe(item, f"{key}.{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _build(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return tuple(_build(item, arrays) for item in value)
    if not isinstance(value, dict) or "type" not in value:
        return value
    if value["type"] == "array":
        return arrays[value["key"]]
    return _TYPES[value["type"]](**{name: _build(item, arrays) for name, item in value.items() if name != "type"})

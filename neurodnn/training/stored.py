"""Tensors with a JSON description in one safetensors file, which is written whole or not at all."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from neurodnn.errors import NeuroDNNError
from neurodnn.files import replacing

VERSION = 1


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies on the CPU, sharing no memory."""
    return {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}


def store(path: Path, kind: str, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    header = {"format": f"neurodnn.{kind}", "version": str(VERSION), "description": json.dumps(description)}
    with replacing(path) as scratch:
        scratch.write_bytes(save(copied(tensors), header))


def retrieve(path: Path, kind: str) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != f"neurodnn.{kind}":
                raise NeuroDNNError(f"{path} is not a NeuroDNN {kind}. Choose another folder.")
            if int(header["version"]) > VERSION:
                raise NeuroDNNError(f"{path} has the newer format version {header['version']}. Upgrade NeuroDNN.")
            names = file.keys()
            return copied({name: file.get_tensor(name) for name in names}), json.loads(header["description"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise NeuroDNNError(f"Cannot read the {kind} {path}: {error}. Delete it and train again.") from error

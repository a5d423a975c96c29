"""`export` a network to another library, and `verify` it there."""

from pathlib import Path
from typing import Any

from neurodnn.converters.lava.folder import NETWORK, Verification, verify_folder, write_folder
from neurodnn.data.sources import sample
from neurodnn.data.trains import source_for
from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike
from neurodnn.ir.network import Network, as_network
from neurodnn.ir.storage import load
from neurodnn.progress import task

FORMATS = ("lava",)
GOLDEN_SAMPLES = 8
VERIFIED_SAMPLES = 16


def export(network: Network, folder: PathLike, format: str = "lava", data: Any = None) -> None:
    """Write a folder that runs without NeuroDNN.

    Its golden inputs are eight samples of `data`, or else synthetic ones, so that no data leaves unasked.
    """
    if format not in FORMATS:
        raise NeuroDNNError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    encoder = as_network(network).encoder
    x = (
        encoder.synthesise(GOLDEN_SAMPLES, seed=1)
        if data is None
        else sample(source_for(encoder, data, "test"), GOLDEN_SAMPLES).x
    )
    with task("Exporting"):
        write_folder(network, Path(folder), x)


def verify(folder: PathLike, data: Any = None, samples: int = VERIFIED_SAMPLES) -> Verification:
    """Run an exported folder's script in Lava, on its golden inputs or on up to `samples` of `data`."""
    if not isinstance(samples, int) or samples < 1:
        raise NeuroDNNError(f"samples is {samples!r}. Give a whole number from 1.")
    source = None if data is None else source_for(load(Path(folder, NETWORK)).encoder, data, "test")
    return verify_folder(Path(folder), None if source is None else sample(source, samples).x)

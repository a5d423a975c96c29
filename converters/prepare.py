"""From a user's model and data to a folded graph that is known to compute what the model does."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from neurodnn.converters.capture.trace import capture
from neurodnn.converters.evaluate import FloatGraph, tensor
from neurodnn.converters.fold import fold
from neurodnn.data.sources import as_source, calibration_sample
from neurodnn.data.split import as_array
from neurodnn.errors import NeuroDNNError, UnsupportedModelError
from neurodnn.ir.graph import Graph
from neurodnn.ir.linear import Array, Shape
from neurodnn.progress import task
from neurodnn.training.normalise import Standardise, behind

MAX_SAMPLES = 1024
# Fewer samples are used if one layer's values for all of them would exceed this.
MAX_VALUES = 1 << 28
CHECKED_SAMPLES = 19
FOLD_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Prepared:
    """`fold_error` is the graph's distance from the model, relative to the size of the model's outputs."""

    graph: Graph
    x: Array
    y: Array | None
    classes: tuple[str, ...]
    fold_error: float


def prepare(model: nn.Module, calibration: Any, mean: Any = None, std: Any = None) -> Prepared:
    if not isinstance(model, nn.Module):
        raise NeuroDNNError(f"A {type(model).__name__} cannot be converted. Give an instance of torch.nn.Module.")
    with torch.random.fork_rng(devices=[]), task("Capturing the model"):
        source = as_source(calibration, "train")
        x, y = calibration_sample(source, MAX_SAMPLES)
        model, shape = runnable(model, x.shape[1:], mean, std)
        graph = fold(capture(model, shape))
        count = max(1, MAX_VALUES // max(map(math.prod, graph.shapes.values())))
        x, y = x[:count].reshape(-1, *shape), None if y is None else y[:count]
        return Prepared(graph, x, y, source.classes, _check(model, graph, x[:CHECKED_SAMPLES]))


def runnable(model: nn.Module, shape: Shape, mean: Any = None, std: Any = None) -> tuple[nn.Module, Shape]:
    """A float32 copy in eval mode that takes unstandardised input, and the shape of sample that it takes.

    Grey images are often stored without their channel axis, so that is tried too.
    """
    try:
        model = copy.deepcopy(model).to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()
    except (RuntimeError, TypeError) as error:
        raise NeuroDNNError(f"Cannot copy the model: {error}. Remove the tensors or handles that it keeps.") from error
    failures: list[Exception] = []
    for candidate in (shape, (1, *shape)):
        try:
            whole = _standardising(model, candidate, mean, std)
            with torch.no_grad():
                whole(torch.zeros(2, *candidate))
            return whole, candidate
        except Exception as error:
            failures.append(error)
    if isinstance(failures[0], NeuroDNNError):
        raise failures[0]
    raise NeuroDNNError(
        f"The model fails on samples of shape {shape}: {failures[0]}. Give data in the shape that it was trained on."
    ) from failures[0]


def _standardising(model: nn.Module, shape: Shape, mean: Any, std: Any) -> nn.Module:
    if mean is None and std is None:
        return model
    standardise = Standardise(shape)
    for name, given in (("mean", mean), ("std", std)):
        if given is not None:
            values = as_array(given).astype(np.float32).ravel()
            if (
                len(values) not in (1, shape[0])
                or not np.isfinite(values).all()
                or (name == "std" and min(values) <= 0)
            ):
                raise NeuroDNNError(
                    f"{name} is {values.tolist()}, for samples of shape {shape}. Give one number, or one a channel; "
                    "std must be positive."
                )
            getattr(standardise, name).view(-1).copy_(tensor(values))
    return behind(standardise, model)


@torch.no_grad()
def _check(model: nn.Module, graph: Graph, x: Array) -> float:
    """Tracing sees one path on one batch size, so compare on real samples and another size."""
    try:
        output = model(tensor(x))
    except Exception as error:
        raise NeuroDNNError(f"The model fails on a batch of {len(x)}: {error}. Let it take any batch size.") from error
    while not isinstance(output, torch.Tensor):
        output = next(iter(output.values() if isinstance(output, dict) else output))
    expected, folded = output.double().numpy(), FloatGraph(graph).outputs(x)
    if not np.isfinite(expected).all():
        raise NeuroDNNError("The model gives NaN or infinite outputs on the calibration data. Check its weights.")
    error = math.inf
    if expected.size == folded.size:
        error = float(np.linalg.norm(folded.ravel() - expected.ravel()) / max(np.linalg.norm(expected), 1e-30))
    if not error <= FOLD_TOLERANCE:
        raise UnsupportedModelError(
            f"The captured graph differs from the model by {error:.2%} of its output, so the model does something that "
            "tracing cannot see: it is random, keeps state, or depends on the batch. Remove that from eval mode."
        )
    return error

"""The command line's MODEL: a class in a Python file, an ONNX or NIR file, a timm model, or a trained folder."""

import math
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from neurodnn.converters.capture.given import TIMM, Given, from_timm, given
from neurodnn.converters.nir.module import from_nir
from neurodnn.errors import NeuroDNNError
from neurodnn.files import as_path
from neurodnn.ir.validate import check_counts
from neurodnn.pipeline.recipe import Model, split_spec
from neurodnn.pipeline.sources import instantiate, stamp
from neurodnn.pipeline.weights import assign_weights, read_weights
from neurodnn.training.builders import build
from neurodnn.training.normalise import Standardise, behind
from neurodnn.training.relufy import with_relu
from neurodnn.training.seeding import seeded
from neurodnn.training.stored import retrieve, store
from neurodnn.training.tables import Table, checked

MODEL = "model.safetensors"

Change = Literal["normalise", "relufy"]

_CPU = torch.device("cpu")


class Blueprint(Table):
    """How to make a model again: what it began as, and what training then changed in it, in order.

    `stamp` is that of the model's Python file when training imported it. `columns` name a table's inputs.
    """

    model: Model
    input_shape: tuple[PositiveInt, ...]
    outputs: PositiveInt
    changes: tuple[Change, ...] = ()
    columns: tuple[str, ...] = ()
    stamp: str | None = None


def open_model(spec: str, weights: Path | None = None, trained: bool = True, dt: float | None = None) -> Given:
    """The model that `spec` names, in float32 and eval mode. Random weights are refused if it must be `trained`."""
    suffix = Path(spec).suffix.lower()
    if suffix in (".onnx", ".nir") and weights:
        raise NeuroDNNError(f"{spec} holds its own weights. Drop --weights.")
    if (suffix == ".nir") != (dt is not None):
        raise NeuroDNNError("A .nir graph needs `neurodnn convert --dt`, the length of its step; no other model does.")
    if dt is not None:
        return Given(from_nir(spec, dt).eval())
    if suffix == ".onnx":
        return given(spec)
    with seeded(0, _CPU):
        if spec.startswith(TIMM):
            found = from_timm(spec, pretrained=trained and not weights)
        elif (located := _located(spec))[0].is_dir():
            model, blueprint = read_folder(located[0])
            found = Given(model, blueprint.input_shape)
        elif weights and weights.is_dir():
            model, blueprint = read_folder(weights, spec)
            return Given(model.eval(), blueprint.input_shape)
        else:
            found = Given(instantiate(*located).float())
            if trained and not weights and not _same_parameters(found.module, instantiate(*located).float()):
                raise NeuroDNNError(
                    f"{spec} makes an untrained model with random weights. Give its own with --weights."
                )
    if weights:
        assign_weights(found.module, read_weights(weights), weights)
    found.module.eval()
    return found


def starting_model(blueprint: Blueprint, seed: int) -> tuple[nn.Module, Blueprint]:
    """The model that training begins with, and its blueprint, which a trained folder brings itself."""
    source, weights = blueprint.model.source, blueprint.model.weights
    with seeded(seed, _CPU):
        if source and Path(source).is_dir():
            model, blueprint = read_folder(Path(source))
        elif weights and Path(weights).is_dir():
            return read_folder(Path(weights), source)
        else:
            model, blueprint = _make(blueprint), _stamped(blueprint, source)
    if weights:
        assign_weights(model, read_weights(Path(weights)), Path(weights))
    return model, blueprint


def write_folder(folder: Path, model: nn.Module, blueprint: Blueprint) -> None:
    store(folder / MODEL, "model", model.state_dict(), blueprint.model_dump(mode="json"))


def read_folder(folder: Path, source: str | None = None) -> tuple[nn.Module, Blueprint]:
    """The folder's model. Its code is the `source` that the user names now, or else named for training it."""
    weights, blueprint = _stored(folder)
    if source:
        blueprint = _stamped(blueprint.model_copy(update={"model": Model(source=source)}), source)
    elif (own := blueprint.model.source) and (not blueprint.stamp or _stamped(blueprint, own) != blueprint):
        raise NeuroDNNError(
            f"{folder} was trained from {own}, which is missing, has been touched since, or is another machine's. A "
            f"folder cannot choose code to run, so name the file as the model yourself, with --weights {folder}."
        )
    model = _make(blueprint)
    assign_weights(model, weights, folder / MODEL)
    return model, blueprint


def learned_columns(*folders: Path | None) -> tuple[str, ...]:
    """The names of a table's inputs, from the first of these that is a trained folder."""
    return next((_stored(folder)[1].columns for folder in folders if folder and (folder / MODEL).is_file()), ())


def _stored(folder: Path) -> tuple[dict[str, Tensor], Blueprint]:
    path = folder / MODEL
    if not path.is_file():
        raise NeuroDNNError(f"{folder} holds no {MODEL}. Give a folder where `neurodnn train` has finished.")
    weights, description = retrieve(path, "model")
    return weights, checked(Blueprint, description, str(path))


def _stamped(blueprint: Blueprint, source: str | None) -> Blueprint:
    path = _located(source)[0] if source else None
    return blueprint.model_copy(update={"stamp": stamp(path) if path and path.is_file() else None})


def _make(blueprint: Blueprint) -> nn.Module:
    source, shape = blueprint.model.source, blueprint.input_shape
    check_counts(math.prod(shape))
    model = instantiate(*_located(source)).float() if source else build(blueprint.model, shape, blueprint.outputs)
    for change in blueprint.changes:
        model = behind(Standardise(shape), model) if change == "normalise" else with_relu(model, torch.zeros(2, *shape))
    return model


def _located(spec: str) -> tuple[Path, str]:
    location, name = split_spec(spec)
    path = as_path(location)
    if not path.is_dir() and path.suffix != ".py":
        raise NeuroDNNError(
            f"{spec} is not a model. Give file.py:ClassOrFactory, with any weights file after --weights, "
            "an .onnx, .nir or NetX file, timm:NAME, or a folder that `neurodnn train` wrote."
        )
    return path, name


def _same_parameters(one: nn.Module, other: nn.Module) -> bool:
    pairs = zip(one.parameters(), other.parameters(), strict=False)
    return all(not nn.parameter.is_lazy(a) and torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)

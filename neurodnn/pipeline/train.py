"""Training a model that a caller passes, or the one that a recipe describes."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from neurodnn.data.load import load_data
from neurodnn.data.sources import as_data
from neurodnn.data.split import Data
from neurodnn.errors import NeuroDNNError
from neurodnn.files import PathLike, claim_folder
from neurodnn.pipeline.models import MODEL, Blueprint, Change, starting_model, write_folder
from neurodnn.pipeline.recipe import Recipe
from neurodnn.training.dead import dead_units
from neurodnn.training.evaluate import Score, evaluate
from neurodnn.training.loop import Fit
from neurodnn.training.probe import device_of, output_of
from neurodnn.training.ranks import launch
from neurodnn.training.samples import some_inputs, survey
from neurodnn.training.seeding import seeded
from neurodnn.training.settings import Training
from neurodnn.training.tables import checked
from neurodnn.training.tasks import find_task, outputs_for
from neurodnn.training.teach import normalises, teach

_DEAD_UNIT_SAMPLES = 512


@dataclass(frozen=True)
class Trained:
    """Every rank gets this result. Only the `leader` should go on to write or print anything."""

    model: nn.Module
    data: Data
    figures: dict[str, Any]
    leader: bool


def train(
    model: nn.Module, data: Any, *, folder: PathLike | None = None, teacher: nn.Module | None = None, **settings: Any
) -> nn.Module:
    """Train a copy of `model` and return it in eval mode. `settings` are the keys of a recipe's [train] table.

    A `folder` gets checkpoints, a metrics log and learning curves, and the same call resumes from it.
    A `teacher`'s outputs are distilled into the model.
    """
    if not isinstance(model, nn.Module):
        raise NeuroDNNError(f"A {type(model).__name__} cannot be trained. Give an instance of torch.nn.Module.")
    training = checked(Training, settings, "the arguments of train")
    # Reading a shuffled DataLoader draws random numbers.
    with seeded(training.seed, device_of(model)):
        data = as_data(data)
    place = None if folder is None else Path(folder)
    return teach(copy.deepcopy(model).float(), data, training, folder=place, teacher=teacher).model


def train_recipe(recipe: Recipe, folder: Path) -> Trained:
    """Train the recipe's model into `folder`, or resume there, and score the chosen weights on the test split."""
    fabric, data = launch(recipe.train), load_data(recipe.data)
    result = fit_recipe(recipe, data, folder)
    model = result.model
    x = some_inputs(data.train, _DEAD_UNIT_SAMPLES, device_of(model))
    figures = _named(result.score, "validation_")
    if data.test and data.test.read(np.arange(1)).y is not None:
        find_task(output_of(model, x[:2]), survey(data.test).labels, result.task.loss)
        score = evaluate(copy.deepcopy(model).to(fabric.device), data.test, result.task, fabric)
        figures = _named(score, "") | {"samples": len(data.test)} | figures
    figures |= {"epochs": len(result.history), "best_epoch": result.best_epoch, "dead_units": dead_units(model, x)}
    return Trained(model, data, figures, fabric.is_global_zero)


def fit_recipe(recipe: Recipe, data: Data, folder: Path) -> Fit:
    """Train the recipe's model on `data.train` and store it in `folder`."""
    settings, leader = recipe.train, launch(recipe.train).is_global_zero
    shape = data.train.read(np.arange(1)).x.shape[1:]
    outputs = 1 if recipe.model.source else outputs_for(survey(data.train).labels, settings.loss, len(data.classes))
    model, blueprint = starting_model(Blueprint(model=recipe.model, input_shape=shape, outputs=outputs), settings.seed)
    asked: dict[Change, bool] = {"normalise": normalises(model, settings), "relufy": settings.relufy}
    changes = *blueprint.changes, *(change for change, wanted in asked.items() if wanted)
    if leader:
        claim_folder(folder, [MODEL])
    result = teach(model, data, settings, folder=folder)
    if leader:
        write_folder(folder, result.model, blueprint.model_copy(update={"changes": changes}))
    return result


def _named(score: Score | None, prefix: str) -> dict[str, Any]:
    if score is None:
        return {}
    return {f"{prefix}rmse": score.loss} if score.accuracy is None else {f"{prefix}accuracy": score.accuracy}

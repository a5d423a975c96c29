import csv
import math

import numpy as np
import optuna
import pytest

from neurodnn.errors import NeuroDNNError
from neurodnn.pipeline import search
from neurodnn.pipeline.models import open_model
from neurodnn.pipeline.recipe import Recipe, amend
from neurodnn.pipeline.search import search_recipe
from neurodnn.pipeline.space import read_space


def recipe(space, **changes):
    small = {"model.kind": "mlp", "model.depth": 1, "model.width": 16, "train.epochs": 1, "search.space": space}
    return amend(Recipe(), small | {f"search.{key}": value for key, value in changes.items()}, "a test")


def rows(folder):
    with (folder / "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def bowl(monkeypatch):
    """Replaces training with an error that is least at a learning rate of 0.001, and lists the rates tried."""
    tried = []

    def objectives(recipe, data, folder):
        tried.append(recipe.train.learning_rate)
        return abs(math.log10(tried[-1]) + 3), 0.0

    monkeypatch.setattr(search, "_objectives", objectives)
    return tried


RATES = {"train": {"learning_rate": [1e-7, 10]}}


@pytest.mark.parametrize(
    ("key", "ends", "median"),
    [
        ("train.learning_rate", [1e-5, 1e-1], 1e-3),
        ("train.beta2", [0.9, 0.999], 0.99),
        ("train.batch_size", [16, 1024], 128),
        ("model.dropout", [0.01, 0.6], 0.3),
        ("train.l1", [0, 1], 0.5),
    ],
)
def test_each_value_is_drawn_on_its_proper_scale(key, ends, median):
    (axis,) = read_space(recipe({key: ends}))
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    values = np.array([axis.draw(study.ask(), None, 1) for _ in range(300)])
    assert ends[0] <= values.min() < values.max() <= ends[1]
    assert 0.42 < (values < median).mean() < 0.58
    assert (values.dtype.kind == "i") == (key == "train.batch_size")


def test_rounds_narrow_around_the_best_value(bowl, tmp_path):
    figures = search_recipe(recipe(RATES, trials=40, rounds=4), tmp_path)
    first, *_, last = np.log10(bowl).reshape(4, 10)
    assert np.ptp(first) > 4
    assert np.abs(last + 3).max() < 0.8
    assert figures["best"]["train.learning_rate"] == pytest.approx(1e-3, rel=0.3)


def test_an_interrupted_search_resumes_to_the_same_trials(bowl, tmp_path, monkeypatch):
    chosen, objectives = recipe(RATES, trials=6), search._objectives
    search_recipe(chosen, tmp_path / "whole")

    def interrupted(recipe, data, folder):
        if folder.name == "003":
            raise KeyboardInterrupt
        return objectives(recipe, data, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "_objectives", interrupted)
        search_recipe(chosen, tmp_path / "parts")
    search_recipe(chosen, tmp_path / "parts")
    assert bowl[6:] == bowl[:6]
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_a_second_worker_shares_the_study_and_leaves_the_first_ones_trial(bowl, tmp_path, monkeypatch):
    chosen, objectives, second = recipe(RATES, trials=5), search._objectives, {}

    def joined(recipe, data, folder):
        if folder.name == "001":
            second.update(search_recipe(chosen, tmp_path))
        return objectives(recipe, data, folder)

    monkeypatch.setattr(search, "_objectives", joined)
    assert search_recipe(chosen, tmp_path)["trials"] == len(bowl) == len(set(bowl)) == 5
    assert (second["trials"], second["running_elsewhere"]) == (4, 1)


def test_a_study_may_grow_but_not_change(bowl, tmp_path):
    search_recipe(recipe(RATES, trials=2), tmp_path)
    assert search_recipe(recipe(RATES, trials=3), tmp_path)["trials"] == len(bowl) == 3
    with pytest.raises(NeuroDNNError, match=r"differs in search\.space"):
        search_recipe(recipe({"train.learning_rate": [0.1, 1]}), tmp_path)


def test_a_real_search_survives_divergence_and_leaves_the_best_model(tmp_path):
    space = {"train.learning_rate": {"choices": [1e-6, 0.02, 1e30]}}
    figures = search_recipe(recipe(space, trials=8, rounds=1), tmp_path)
    assert figures["best"] == {"train.learning_rate": 0.02}
    assert figures["failed"] == sum(row["train.learning_rate"] == "1e+30" for row in rows(tmp_path)) > 0
    assert open_model(figures["folder"]).module[1].out_features == 16


def test_a_search_where_every_trial_fails_gives_the_cause(tmp_path):
    with pytest.raises(NeuroDNNError, match=r"Every trial failed\. Training diverged"):
        search_recipe(recipe({"train.learning_rate": [1e30]}, trials=1), tmp_path)


def test_the_front_trades_accuracy_against_synaptic_operations(tmp_path):
    chosen = recipe({"model.width": {"choices": [4, 64]}}, trials=4, rounds=1, objective="synops")
    front = search_recipe(amend(chosen, {"convert.steps": 8, "train.epochs": 3}, "a test"), tmp_path)["front"]
    wide, *_, narrow = front.values()
    assert (wide["model.width"], narrow["model.width"]) == (64, 4)
    assert wide["error"] < narrow["error"]
    assert wide["synops"] > 4 * narrow["synops"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.learning_rat": [0.1, 1]}, "Did you mean train.learning_rate"),
        ({"train.beta1": [0.5, 1]}, "less than 1"),
        ({"train.l2": 0.1}, r"Give \[low, high\]"),
        ({"train.seed": [0, 9]}, "the same in every trial"),
        ({}, "is empty"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(tmp_path, space, message):
    with pytest.raises(NeuroDNNError, match=message):
        search_recipe(recipe(space), tmp_path)
    assert not any(tmp_path.iterdir())

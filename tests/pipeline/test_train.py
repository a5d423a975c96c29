import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import neurodnn as nd
from neurodnn.pipeline.models import open_model
from neurodnn.pipeline.recipe import Recipe, amend
from neurodnn.pipeline.train import train_recipe

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, 10)

    def forward(self, x):
        return self.last(nn.functional.elu(self.first(x.flatten(1))))
"""


def recipe(changes):
    return amend(Recipe(), {"train.epochs": 2} | changes, "a test")


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 10))


def test_the_default_recipe_learns_the_digits(tmp_path):
    trained = train_recipe(Recipe(), tmp_path)
    assert trained.figures["validation_accuracy"] >= 0.985
    x, y = trained.data.test
    assert (
        trained.figures["accuracy"] == (open_model(str(tmp_path)).module(torch.tensor(x)).argmax(1).numpy() == y).mean()
    )


def test_train_changes_neither_its_arguments_nor_the_random_state():
    x, y = map(torch.tensor, nd.load_data("digits").train)
    model = small()
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])
    loader = DataLoader(TensorDataset(x, y), 100, shuffle=True)
    with torch.no_grad():
        trained = nd.train(model, loader, epochs=3, learning_rate=0.02, initialise="msra", augment={"zoom": 0.05})
    torch.testing.assert_close([model.state_dict(), x, torch.get_rng_state()], before, rtol=0, atol=0)
    assert model.training and not trained.training
    assert (trained(x).argmax(1) == y).float().mean() > 0.7


def test_threads_train_to_the_same_result_as_one_alone():
    model, data = small(), nd.load_data("digits")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: nd.train(model, data, epochs=2), range(2)))
    assert all(torch.equal(result[1].weight, nd.train(model, data, epochs=2)[1].weight) for result in results)


def test_an_unknown_argument_suggests_the_right_one():
    with pytest.raises(nd.NeuroDNNError, match=r"Did you mean train\.batch_size"):
        nd.train(small(), "digits", batchsize=3)


@pytest.mark.parametrize("own", [False, True])
def test_a_changed_model_loads_from_its_folder_and_trains_further(tmp_path, own):
    (tmp_path / "net.py").write_text(SOURCE)
    model = {"model.source": f"{tmp_path}/net.py:Net"} if own else {"model.kind": "mlp", "model.activation": "maxout"}
    first = train_recipe(recipe(model | {"train.relufy": True, "train.auxiliary": [] if own else [1]}), tmp_path / "a")
    second = train_recipe(recipe({"model.source": str(tmp_path / "a"), "train.normalise": True}), tmp_path / "b")
    x = torch.rand(3, 1, 8, 8)
    assert torch.equal(open_model(str(tmp_path / "a")).module(x), first.model(x))
    assert torch.equal(open_model(str(tmp_path / "b")).module(x), second.model(x))


def test_a_folder_runs_only_code_that_its_user_has_named(tmp_path):
    (source := tmp_path / "net.py").write_text(SOURCE)
    folder, x = tmp_path / "run", torch.rand(3, 1, 8, 8)
    trained = train_recipe(recipe({"model.source": f"{source}:Net", "train.relufy": True}), folder)
    (tmp_path / "sent.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close(){SOURCE}")
    (tmp_path / "sent.py").replace(source)
    with pytest.raises(nd.NeuroDNNError, match="cannot choose code to run"):
        open_model(str(folder))
    with pytest.raises(nd.NeuroDNNError, match="cannot choose code to run"):
        train_recipe(recipe({"model.source": str(folder)}), tmp_path / "further")
    assert not (tmp_path / "ran").exists()
    assert torch.equal(open_model(f"{source}:Net", folder).module(x), trained.model(x))
    further = train_recipe(recipe({"model.source": f"{source}:Net", "model.weights": str(folder)}), tmp_path / "on")
    assert torch.equal(open_model(str(tmp_path / "on")).module(x), further.model(x))


def test_only_a_change_to_training_stops_a_folder_from_being_reused(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    own = {"model.source": f"{tmp_path}/net.py:Net"}
    first = train_recipe(recipe(own), tmp_path / "run")
    assert train_recipe(recipe(own | {"convert.steps": 4}), tmp_path / "run").figures == first.figures
    with pytest.raises(nd.NeuroDNNError, match="differs in epochs"):
        train_recipe(recipe(own | {"train.epochs": 3}), tmp_path / "run")
    (tmp_path / "net.py").write_text(SOURCE.replace("elu", "relu"))
    with pytest.raises(nd.NeuroDNNError, match="differs in the model"):
        train_recipe(recipe(own), tmp_path / "run")


def test_a_regression_recipe_reports_rmse(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 3))
    y = np.abs(x[:, :2])
    np.savez(tmp_path / "d.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    trained = train_recipe(recipe({"data": str(tmp_path / "d.npz"), "train.epochs": 15}), tmp_path / "run")
    errors = trained.model(torch.tensor(x[500:]).float()).detach().numpy() - y[500:]
    assert trained.figures["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert trained.figures["rmse"] < y.std() / 3
    assert "accuracy" not in trained.figures

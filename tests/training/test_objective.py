import numpy as np
import pytest
import torch
from torch import nn

from neurodnn.data.split import Data, array_split
from neurodnn.errors import NeuroDNNError
from neurodnn.training.loop import fit
from neurodnn.training.settings import Training

QUICK = {"epochs": 8, "learning_rate": 0.02}


def test_l1_drives_weights_to_zero_and_l2_shrinks_them(mlp, digits):
    plain, l1, l2 = (
        fit(mlp(), digits, Training(**QUICK, validation=0, **penalty)).model[1].weight
        for penalty in ({}, {"l1": 1e-3}, {"l2": 3e-2})
    )
    assert (l1.abs() < 1e-3).float().mean() > 0.5 > 0.05 > (plain.abs() < 1e-3).float().mean()
    assert l2.norm() < 0.6 * plain.norm()


def test_penalties_leave_out_biases_and_batch_norm(mlp, digits):
    one_step = {"epochs": 1, "batch_size": 600, "optimiser": "sgd"}
    plain, penalised = (
        fit(mlp(batch_norm=True), digits, Training(**one_step, **penalty)).model.state_dict()
        for penalty in ({}, {"l1": 0.1, "l2": 0.1})
    )
    assert {name for name in plain if not torch.equal(plain[name], penalised[name])} == {
        "1.weight",
        "4.weight",
        "7.weight",
    }


def test_a_modules_own_penalty_is_minimised(mlp, digits):
    class Quiet(nn.ReLU):
        def forward(self, x):
            self.output = x.relu()
            return self.output

        def penalty(self):
            return self.output.mean()

    plain, quiet = mlp(), mlp()
    quiet[2] = Quiet()
    x = torch.tensor(next(iter(digits.train)))
    loud, soft = (fit(model, digits, Training(**QUICK)).model[:3](x).mean() for model in (plain, quiet))
    assert soft < loud / 3


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_final_softmax_trains_as_its_logits_would(mlp, digits, ending):
    plain, ended = (fit(model, digits, Training(epochs=2)) for model in (mlp(), nn.Sequential(mlp(), ending)))
    assert ended.score.loss == pytest.approx(plain.score.loss, rel=1e-3)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sequential(nn.Sigmoid(), nn.Flatten(0))])
def test_log_loss_learns_the_probability_of_a_noisy_label(ending):
    data = Data(array_split(np.zeros((200, 1)), np.arange(200) % 4 == 0))
    result = fit(nn.Sequential(nn.Linear(1, 1), ending), data, Training(epochs=30, learning_rate=0.1, validation=0))
    assert result.task.loss == "log_loss"
    assert result.model[0].bias.sigmoid().item() == pytest.approx(0.25, abs=0.01)


def test_log_loss_makes_each_class_a_probability_of_its_own(mlp, digits):
    result = fit(mlp(), digits, Training(epochs=15, learning_rate=0.03, loss="log_loss"))
    assert result.score.accuracy > 0.8
    assert result.model(torch.tensor(next(iter(digits.train)))).sigmoid().sum(1).mean().item() == pytest.approx(
        1, abs=0.1
    )


def test_one_hot_and_float_labels_are_classes_too(mlp, digits):
    x, y = digits.train
    labellings = y, np.eye(10)[y], y[:, None].astype(np.float32), y.astype(np.uint8)
    assert len({fit(mlp(), Data(array_split(x, labels)), Training(epochs=1)).score for labels in labellings}) == 1


def test_regression_finds_the_coefficients_and_reports_the_noise():
    random = np.random.default_rng(0)
    x = random.normal(size=(800, 2))
    data = Data(array_split(x, x @ [2, -1] + random.normal(0, 0.3, 800)))
    result = fit(nn.Linear(2, 1), data, Training(epochs=10, learning_rate=0.1, validation=0.3))
    assert result.model.weight[0].tolist() == pytest.approx([2, -1], abs=0.1)
    assert result.score.loss == pytest.approx(0.3, abs=0.04)
    assert result.score.accuracy is None


def test_distillation_teaches_what_the_labels_do_not(mlp, digits, accuracy):
    teacher = nn.Sequential(fit(mlp(), digits, Training(**QUICK)).model, nn.Softmax(1))
    blank = Data(array_split(next(iter(digits.train)), np.zeros(600, int)))
    assert accuracy(fit(mlp(), blank, Training(**QUICK, distillation=1, validation=0), teacher=teacher).model) > 0.85
    assert teacher.training


def test_distillation_of_a_regression_blends_teacher_and_targets():
    teacher = nn.Linear(1, 1)
    nn.init.constant_(teacher.bias, 3)
    data = Data(array_split(np.zeros((64, 1)), np.full(64, 0.5)))
    student = fit(nn.Linear(1, 1), data, Training(epochs=150, learning_rate=0.1, validation=0), teacher=teacher).model
    assert student.bias.item() == pytest.approx(2.5, abs=0.05)  # The least of |b - 0.5| + (b - 3)².


def test_auxiliary_heads_reach_layers_that_the_output_does_not_and_are_dropped(mlp, digits):
    def moved(auxiliary):
        model = mlp(depth=12, activation="sigmoid")
        names, start = list(model.state_dict()), model[1].weight.clone()
        fit(model, digits, Training(epochs=1, optimiser="sgd"), auxiliary=auxiliary)
        assert list(model.state_dict()) == names
        return (model[1].weight - start).norm().item()

    assert moved([1, 1, 1, 1, 1]) > 1000 * moved([])
    assert moved([1e-2] * 5) < moved([1] * 5) / 10
    with pytest.raises(NeuroDNNError, match="room for 11 auxiliary heads"):
        moved([1] * 12)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "no labels"),
        (np.arange(20), "from 0 to 19, and the model has 10"),
        (np.full(20, -1), "from -1"),
        (np.full(20, np.nan), "NaN"),
        (np.zeros((20, 3)), "10 values a sample and the targets have 3"),
    ],
)
def test_labels_that_do_not_suit_the_model_are_refused(mlp, labels, message):
    with pytest.raises(NeuroDNNError, match=message):
        fit(mlp(), Data(array_split(np.zeros((20, 64)), labels)), Training())


def test_inputs_that_do_not_suit_the_model_are_refused(mlp):
    with pytest.raises(NeuroDNNError, match=r"failed on a batch of shape \[2, 63\]"):
        fit(mlp(), Data(array_split(np.zeros((20, 63)), np.zeros(20, int))), Training())

"""Annealing other activations into ReLU while a model trains."""

from collections import Counter
from itertools import count

import torch
from torch import Tensor, nn

from neurodnn.training.activations import Function, Intercepting, Maxout
from neurodnn.training.probe import layers, output_of, watching

# The rest of training recovers with plain ReLU.
_ANNEALING_SHARE = 0.5


class Relufied(nn.Module):
    """Runs `model` with ReLU in place of the first `hidden` activations that it calls."""

    share = 1.0

    def __init__(self, model: nn.Module, hidden: int) -> None:
        super().__init__()
        self.model, self.hidden = model, hidden

    def forward(self, x: Tensor) -> Tensor:
        calls = count()

        def blend(name: str, function: Function, z: Tensor) -> Tensor:
            if self.share == 1 or next(calls) >= self.hidden or name == "relu":
                return function(z)
            return (1 - self.share) * function(z) + self.share * z.relu()

        with Intercepting(blend, relus=self.hidden if self.share == 1 else 0):
            output: Tensor = self.model(x)
        return output


class Relufying(Relufied):
    """Moves from the model's own activations to ReLU as training goes on."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__(model, len(_hidden_activations(model, x)[0]))
        self.share = 0.0

    def anneal(self, progress: float) -> None:
        self.share = min(1.0, progress / _ANNEALING_SHARE)

    @property
    def settled(self) -> bool:
        return self.share == 1


def with_relu(model: nn.Module, x: Tensor) -> nn.Module:
    """Put ReLU modules in place of `model`'s hidden activation modules; wrap it if its code calls others itself."""
    _, modules = _hidden_activations(model, x)
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if name and module in modules:
            relu = nn.ReLU(getattr(module, "inplace", False))
            model.set_submodule(name, nn.Sequential(module.first, relu) if isinstance(module, Maxout) else relu)
    names, _ = _hidden_activations(model, x)
    return (model if set(names) <= {"relu"} else Relufied(model, len(names))).eval()


@torch.no_grad()
def _hidden_activations(model: nn.Module, x: Tensor) -> tuple[list[str], set[nn.Module]]:
    """The activations called before the last layer, and the modules that do nothing but call one of those.

    A later one, such as a final sigmoid, gives the outputs their meaning and has to stay.
    """
    names: list[str] = []
    last_call: Counter[nn.Module] = Counter()
    stock = [m for m in model.modules() if type(m).__module__ == nn.ReLU.__module__ or isinstance(m, Maxout)]
    latest: Tensor | None = None

    def call(name: str, function: Function, z: Tensor) -> Tensor:
        nonlocal latest
        names.append(name)
        latest = function(z)
        return latest

    def note(module: nn.Module, read: Tensor, output: Tensor) -> None:
        if module not in stock or output is latest or output is read:
            last_call[module] = len(names)

    with watching([*layers(model), *stock], note), Intercepting(call):
        output_of(model, x)
    hidden = max((last_call[layer] for layer in layers(model)), default=len(names))
    return names[:hidden], {module for module in stock if 0 < last_call[module] <= hidden}

"""Three textbook results about depth, on the digits. Usage: python examples/textbook.py [FOLDER]"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import neurodnn as nd
from neurodnn.training.builders import Residual, build
from neurodnn.training.initialise import initialise
from neurodnn.training.settings import Architecture, Training
from neurodnn.training.teach import teach

DATA = nd.load_data("digits")
X, Y = map(torch.tensor, DATA.train)
SEEDS = range(3)

Curves = dict[str, list[list[float]]]


def model(seed: int, **choices: object) -> nn.Sequential:
    torch.manual_seed(seed)
    return build(Architecture(**choices), (1, 8, 8), 10)


def losses(name: str, network: nn.Module, **settings: object) -> list[float]:
    result = teach(network, DATA, Training(optimiser="momentum", validation=0, normalise=True, **settings))
    error = (result.model(X).argmax(1) != Y).float().mean()
    print(f"  {name}, seed {settings['seed']}: training loss {result.history[-1].loss:.3f}, error {error:.1%}")
    return [epoch.loss for epoch in result.history]


def initialisation() -> Curves:
    """A plain 30-layer ReLU network"""
    deep = {"kind": "mlp", "depth": 29, "width": 128, "batch_norm": False}
    return {
        method: [
            losses(method, model(seed, **deep), initialise=method, learning_rate=0.003, epochs=15, seed=seed)
            for seed in SEEDS
        ]
        for method in ("xavier", "msra", "lsuv")
    }


def shortcuts() -> Curves:
    """A 56-layer network with and without shortcuts"""
    curves: Curves = {"plain": [], "residual": []}
    for name, runs in curves.items():
        for seed in SEEDS:
            network = model(seed, kind="resnet", stages=3, depth=9, width=4)
            if name == "plain":
                network = nn.Sequential(
                    *(nn.Sequential(m.body, m.activation) if isinstance(m, Residual) else m for m in network)
                )
            runs.append(losses(name, network, initialise="msra", epochs=10, seed=seed))
    return curves


def gradients() -> Curves:
    """Gradients in a new 12-layer network"""
    curves: Curves = {}
    for activation, method in (("sigmoid", "xavier"), ("tanh", "xavier"), ("relu", "msra")):
        for seed in SEEDS:
            network = model(seed, kind="mlp", depth=11, activation=activation, batch_norm=False)
            initialise(network, method, X)
            nn.functional.cross_entropy(network(X), Y).backward()
            norms = [layer.weight.grad.norm().item() for layer in network if isinstance(layer, nn.Linear)]
            print(
                f"  {activation}, seed {seed}: the first layer's gradient is {norms[0] / norms[-1]:.2g} of the last's"
            )
            curves.setdefault(activation, []).append(norms)
    return curves


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for experiment, xlabel, ylabel in (
        (initialisation, "epoch", "training loss"),
        (shortcuts, "epoch", "training loss"),
        (gradients, "layer", "norm of the weights' gradient"),
    ):
        print(experiment.__doc__)
        figure = Figure((5.5, 3.6), layout="constrained")
        axes = figure.subplots()
        for colour, (name, runs) in enumerate(experiment().items()):
            for seed, values in zip(SEEDS, runs, strict=True):
                axes.semilogy(range(1, len(values) + 1), values, f"C{colour}", label=None if seed else name)
        axes.set(title=experiment.__doc__, xlabel=xlabel, ylabel=ylabel)
        axes.legend(title="one line a seed")
        figure.savefig(folder / f"{experiment.__name__}.png", dpi=120)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/textbook"))

"""What each epoch measured: the metrics log and the learning curves."""

import csv
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from neurodnn.files import replacing


@dataclass(frozen=True)
class Epoch:
    """`loss` is the mean over the epoch's batches without penalties; `learning_rate` is its first step's."""

    epoch: int
    learning_rate: float
    loss: float
    validation_loss: float | None
    validation_accuracy: float | None


def write_log(history: Sequence[Epoch], path: Path) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[field.name for field in fields(Epoch)], *map(astuple, history)])


def draw_curves(history: Sequence[Epoch], kept: int, path: Path) -> None:
    """Plot loss and accuracy, marking the epoch whose weights were kept."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = {"loss": {"training": "loss", "validation": "validation_loss"}}
    if history[0].validation_accuracy is not None:
        panels["accuracy"] = {"validation": "validation_accuracy"}
    figure = Figure((4.5 * len(panels), 3.2), layout="constrained")
    for axes, (measure, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, field in curves.items():
            values = [getattr(epoch, field) for epoch in history]
            if values[0] is not None:
                colour = "C0" if label == "training" else "C1"
                axes.plot([epoch.epoch for epoch in history], values, ".-", color=colour, label=label)
        axes.axvline(kept, color="grey", linestyle=":", label="weights kept")
        axes.set(xlabel="epoch", ylabel=measure)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)

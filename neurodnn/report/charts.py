"""Where a line chart's points and ticks lie. The template draws them."""

import math
from dataclasses import dataclass

from matplotlib.ticker import LogLocator, MaxNLocator


@dataclass(frozen=True)
class Point:
    """The network at one number of steps. `score` is an accuracy or an error."""

    steps: int
    synops: float
    score: float


@dataclass(frozen=True)
class Curve:
    """`measure` names the score. `reference` is that of the same weights as a ReLU network, if there is one."""

    measure: str
    samples: int
    points: list[Point]
    reference: float | None


@dataclass(frozen=True)
class Chart:
    """Positions run from 0 to 1, rightward and upward. A tick is a position and its value."""

    points: list[tuple[float, float, Point]]
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    reference: float | None


def chart(curve: Curve, against: str) -> Chart:
    """The scores against "steps" or "synops", which is drawn on a logarithmic axis."""
    xs = [max(1.0, getattr(point, against)) for point in curve.points]
    left, right = min(xs) / 1.25, max(xs) * 1.25
    scores = [point.score for point in curve.points] + ([] if curve.reference is None else [curve.reference])
    margin = max(0.005, (max(scores) - min(scores)) / 20)
    top = min(max(scores) + margin, 1.0 if curve.measure == "accuracy" else math.inf)
    levels = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(max(0.0, min(scores) - margin), top)

    def across(x: float) -> float:
        return math.log(x / left) / math.log(right / left)

    def up(score: float) -> float:
        return float((score - levels[0]) / (levels[-1] - levels[0]))

    marks = LogLocator(subs=(1, 2, 5) if right < 300 * left else (1,), numticks=20).tick_values(left, right)
    marks = xs if against == "steps" else [mark for mark in marks if left <= mark <= right] or xs[:1]
    return Chart(
        [(across(x), up(point.score), point) for x, point in zip(xs, curve.points, strict=True)],
        [(across(mark), mark) for mark in marks],
        [(up(level), level) for level in levels],
        None if curve.reference is None else up(curve.reference),
    )

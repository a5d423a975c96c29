"""Where accuracy went: each stage of a conversion against the float model, and each layer against its activation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from neurodnn.converters.evaluate import FloatGraph, batch_size, tensor
from neurodnn.converters.prepare import Prepared
from neurodnn.converters.quantise.model import QuantisedModel
from neurodnn.data.labels import answers, score
from neurodnn.errors import ConversionError, NeuroDNNError
from neurodnn.ir.coding import activate
from neurodnn.ir.graph import Layer
from neurodnn.ir.linear import Array
from neurodnn.ir.network import Network
from neurodnn.sim.run import run

LAYER_SAMPLES = 64


@dataclass(frozen=True)
class Fidelity:
    """Outputs against the float model's, both taken before any final softmax or sigmoid.

    `error` is their distance, relative to how much the float outputs vary. `agreement` is the share of equal answers.
    `skill` is 1 for a perfect copy, and 0 for one that is no better than a constant answer.
    """

    error: float
    agreement: float
    skill: float

    @staticmethod
    def of(scores: Array, floats: Array) -> "Fidelity":
        spread, size = np.linalg.norm(floats - floats.mean(0)), np.linalg.norm(floats) + 1e-30
        # Outputs that never vary are compared with their size instead.
        error = np.linalg.norm(scores - floats) / (spread if spread > 1e-6 * size else size)
        wanted = answers(floats)
        agreement, commonest = (answers(scores) == wanted).mean(), np.bincount(wanted.ravel()).max() / wanted.size
        skill = max(1 - error, (agreement - commonest) / (1 - commonest) if commonest < 0.9 else -np.inf)
        return Fidelity(float(error), float(agreement), float(skill))

    @property
    def collapsed(self) -> bool:
        return self.skill < 1 / 3


def spiking_scores(network: Network, x: Array) -> Array:
    return network.readout.scores(run(network, x).voltage)


@torch.no_grad()
def float_scores(prepared: Prepared) -> Array:
    return _scores(FloatGraph(prepared.graph), prepared)


@torch.no_grad()
def draw_up(model: QuantisedModel, prepared: Prepared, floats: Array, spiking: Array) -> dict[str, Any]:
    """The ledger that a Network carries. Raises if the conversion has collapsed."""
    staged = model.schedule.name == "staged"
    quantised = spiking if staged else _scores(model.counted, prepared)
    layers, fidelity = _layers(model, prepared.x[:LAYER_SAMPLES]), Fidelity.of(spiking, floats)
    if fidelity.collapsed:
        raise ConversionError(_diagnosis(model, fidelity, layers))
    stages: dict[str, dict[str, float]] = {
        "float": {"error": 0.0, "agreement": 1.0, **_labelled(floats, prepared)},
        "folded": {"error": prepared.fold_error, "agreement": 1.0, **_labelled(floats, prepared)},
    }
    for name, scores in (("quantised", quantised), ("spiking", spiking)):
        own = Fidelity.of(scores, floats)
        stages[name] = {"error": own.error, "agreement": own.agreement, **_labelled(scores, prepared)}
    return {"samples": len(floats), "stages": stages, "layers": layers, "headroom": model.headroom()}


def summary(network: Network) -> dict[str, Any]:
    """The network's timing and ledger, with the layers that add most error, saturate most and fall most silent."""
    ledger = network.ledger
    worst = {
        measure: {row["name"]: row[measure] for row in sorted(ledger["layers"], key=lambda row: -row[measure])[:3]}
        for measure in ("added_error", "saturation", "silence")
    }
    return {
        "schedule": network.schedule,
        "steps": network.steps,
        "latency": network.latency,
        "period": network.period,
        "calibration_samples": ledger["samples"],
        **ledger["stages"],
        **{f"most_{measure}": {k: v for k, v in layers.items() if v} or None for measure, layers in worst.items()},
        "headroom": ledger["headroom"],
    }


def _scores(model: Callable[[torch.Tensor], torch.Tensor], prepared: Prepared) -> Array:
    return torch.cat([model(part) for part in tensor(prepared.x).split(batch_size(prepared.graph))]).numpy()


def _labelled(scores: Array, prepared: Prepared) -> dict[str, float]:
    """Calibration needs no labels, so those that do not fit the outputs are passed over."""
    graph, names = prepared.graph, len(prepared.classes)
    if prepared.y is None or names not in (0, max(2, (*graph.output_shape, 1)[0])):
        return {}
    try:
        return score(activate(scores, graph.activation, graph.axis), prepared.y, graph.activation == "sigmoid")
    except NeuroDNNError:
        return {}


def _layers(model: QuantisedModel, x: Array) -> list[dict[str, Any]]:
    """`saturation` is the share of active neurons at the largest count; `silence` that of live channels lost."""
    sums: dict[Layer, torch.Tensor] = {}
    live: dict[Layer, torch.Tensor] = {}
    floats = FloatGraph(model.graph)
    for part in tensor(x).split(max(1, batch_size(model.graph) // model.schedule.frames)):
        spiking = (item for item in model.run(part) if isinstance(item[0], Layer))
        for (layer, wanted), (_, activity, integers) in zip(floats.sums(part), spiking, strict=True):
            counts, values, code = activity.new_zeros(wanted.shape), activity, integers.code
            if layer.kind != "linear":
                counts = activity.sum(0)
                values = counts * code.step[:, None, None] + (0 if code.offset is None else code.offset[:, None, None])
            wanted = wanted.clamp(0, layer.ceiling) if layer.kind == "relu" else wanted
            row = [(values - wanted).square(), wanted.square(), counts == model.schedule.steps, counts > 0]
            sums[layer] = torch.stack([item.sum().double() for item in row]) + sums.get(layer, 0)
            live[layer] = torch.stack([item.abs().sum((0, 2, 3)) for item in (wanted, values)]) + live.get(layer, 0)
    errors, rows = dict[str, float](), []
    for node in model.graph.nodes:
        inherited = errors[node.name] = max(errors.get(source, 0.0) for source in node.sources)
        if isinstance(node, Layer):
            squared, size, saturated, active = sums[node].tolist()
            errors[node.name] = error = (squared / size) ** 0.5 if size else 0.0
            wanted, got = live[node] > 0
            rows.append(
                {
                    "name": node.name,
                    "origin": node.origin,
                    "error": error,
                    "added_error": max(0.0, error - inherited),
                    "saturation": saturated / max(1, active),
                    "silence": int((wanted & ~got).sum()) / max(1, int(wanted.sum())),
                }
            )
    return rows


def _diagnosis(model: QuantisedModel, fidelity: Fidelity, layers: list[dict[str, Any]]) -> str:
    worst, schedule = max(layers, key=lambda row: row["added_error"]), model.schedule
    staged = "" if schedule.name == "staged" else ', schedule="staged"'
    return (
        f"The conversion collapsed at steps={schedule.steps}: its output error is {fidelity.error:.0%}, and it gives "
        f"{fidelity.agreement:.0%} of the float model's answers. Most is lost in {worst['name']!r}, from "
        f"{worst['origin']}: error {worst['error']:.0%}, {worst['saturation']:.0%} saturated, {worst['silence']:.0%} "
        f"silent. Try more steps{staged}, tune=300, or calibration data that is scaled as in training."
    )

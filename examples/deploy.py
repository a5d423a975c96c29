"""A deployment pipeline on the digits: train, convert, gate on accuracy, export and verify.

    python examples/deploy.py out/ [FORMAT ...]

It exits with status 1 if a gate fails, so that it can guard a release.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import neurodnn as nd

LEAST_ACCURACY = 0.95


def main(folder: Path, formats: list[str]) -> None:
    torch.manual_seed(0)
    data = nd.load_data("digits")
    model = nd.train(nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10)), data, epochs=30)
    network = nd.convert(model, data, steps=8)
    result = nd.simulate(network, data)
    print(f"{result.accuracy:.2%} of {result.samples} test digits, at {result.synops:,.0f} synaptic operations each")
    if result.accuracy < LEAST_ACCURACY:
        sys.exit(f"The accuracy is below {LEAST_ACCURACY:.0%}.")
    network.save(folder / "digits.snn")
    for format in formats:
        nd.export(network, folder / format, format)
        proof = nd.verify(folder / format, data, samples=8)
        print(f"{format}: {proof.mismatches} mismatches in {proof.spikes:,} spikes")
        if proof.mismatches:
            sys.exit(f"The export differs in {proof.where}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "deployed"), sys.argv[2:] or ["lava"])

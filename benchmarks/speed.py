"""Samples a second at 16 steps: `nd.simulate` beside SpikingJelly 2.0, in one process.

SpikingJelly gets its best step mode and batch size. Its converter needs neither torchvision nor the rest of its list:

    pip install --no-deps spikingjelly==2.0.0 && pip install loguru requests tqdm
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from reference import load, parser
from spikingjelly.activation_based import ann2snn, functional

import neurodnn as nd

STEPS = 16


def rate(work: Callable[[], Any], samples: int, seconds: float = 1.5) -> float:
    """The best of at least two runs, after one to warm up."""
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return samples / min(times)


@torch.inference_mode()
def run_peer(snn: torch.nn.Module, x: torch.Tensor, mode: str) -> torch.Tensor:
    functional.reset_net(snn)
    return snn(x.expand(STEPS, *x.shape)).sum(0) if mode == "m" else sum(snn(x) for _ in range(STEPS))


def peer_rates(model: torch.nn.Module, calibration: torch.Tensor, x: torch.Tensor) -> dict[tuple[str, int], float]:
    batches = [(part, None) for part in calibration.split(128)]
    snn = ann2snn.Converter(recipe=ann2snn.RateCodingRecipe(dataloader=batches, mode="99.9%")).convert(
        copy.deepcopy(model)
    )
    rates, wanted = {}, run_peer(snn, x[:4], "s")
    for mode in "sm":
        functional.set_step_mode(snn, mode)
        assert torch.allclose(run_peer(snn, x[:4], mode), wanted, atol=0.1 * wanted.abs().max().item())
        for size in (1, 4, 16, 64, 256):
            if len(rates) > 2 and size * STEPS / max(rates.values()) > 20:
                break
            rates[mode, size] = rate(partial(run_peer, snn, x[:size], mode), size)
    return rates


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="+", metavar="MODEL")
    arguments = options.parse_args()
    for name in arguments.names:
        model, calibration, test = load(name, arguments)
        x = test.read(torch.arange(0, len(test), 5).numpy()).x
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (model.mean, model.std))
        rates = peer_rates(model, (torch.tensor(calibration.x) - mean) / std, (torch.tensor(x) - mean) / std)
        (mode, size), peer = max(rates.items(), key=lambda item: item[1])
        print(f"{name}: SpikingJelly {peer:,.0f} a second (mode {mode}, batch {size})", flush=True)
        staged, streaming = (
            nd.convert(model, calibration.x, STEPS, schedule, mean=model.mean, std=model.std)
            for schedule in ("staged", "streaming")
        )
        assert (nd.simulate(staged, x).output == nd.simulate(staged, x, stepped=True).output).all()
        cases = {"staged": (staged, False), "staged, stepped": (staged, True), "streaming": (streaming, True)}
        for label, (network, stepped) in cases.items():
            ours = rate(partial(nd.simulate, network, x, stepped=stepped), len(x))
            print(f"  {label}: {ours:,.0f} a second, {ours / peer:.1f}x", flush=True)


if __name__ == "__main__":
    main()

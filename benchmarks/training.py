"""Forward and backward through surrogate gradients: `nd.nn` beside SpikingJelly, snnTorch and Norse, in one process.

Every library runs the same weights, with a LIF that keeps half its voltage and resets to zero, and gets its fastest
eager mode and memory layout. The floor is the same network with ReLU in place of LIF. Activation memory is what
autograd keeps for the backward pass, weights left out. The input counts where it stands for a layer's output.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import norse.torch as norse
import snntorch
import torch
from norse.torch.functional.lif_box import lif_box_feed_forward_step
from spikingjelly.activation_based import functional, neuron, surrogate
from spikingjelly.activation_based.layer import SeqToANNContainer
from torch import Tensor, nn

import neurodnn as nd

BATCH, FIRING = 16, 0.1
TARGETS = {"neurons": 4.0, "mlp": 2.0, "cnn": 1.5}

# Makes a layer of neurons over [time, N, ...], or over one step if that is the mode.
Maker = Callable[..., nn.Module]


class Stepped(nn.Module):
    """Runs a layer of one step over all of them."""

    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.step(frame) for frame in x])


class NorseStep(nn.Module):
    """Norse's one-variable LIF, without its module's checks. It halves its input, and so its threshold is half."""

    parameters_ = norse.LIFBoxParameters(tau_mem_inv=torch.tensor(500.0), v_th=torch.tensor(0.5))

    def reset(self) -> None:
        self.state = norse.LIFBoxFeedForwardState(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        spikes, self.state = lif_box_feed_forward_step(x, self.state, self.parameters_)
        return spikes


class SnnTorchStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lif = snntorch.Leaky(0.5, reset_mechanism="zero")

    def reset(self) -> None:
        self.voltage = self.lif.reset_mem()

    def forward(self, x: Tensor) -> Tensor:
        spikes, self.voltage = self.lif(x, self.voltage)
        return spikes


def jelly(mode: str) -> nn.Module:
    return neuron.LIFNode(2.0, False, surrogate_function=surrogate.ATan(), detach_reset=True, step_mode=mode)


def workload(name: str) -> tuple[list[nn.Module | None], Tensor]:
    """The layers of one step, with None for the neurons, and the input."""
    torch.manual_seed(0)
    if name == "neurons":
        return [None], (torch.rand(100, BATCH, 4096) < FIRING).float().mul(1.5).requires_grad_()
    if name == "mlp":
        layers, shape = [nn.Linear(700, 512), None, nn.Linear(512, 512), None, nn.Linear(512, 20)], (100, BATCH, 700)
    else:
        layers, shape = [], (16, BATCH, 2, 32, 32)
        for before, after in ((2, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), None, nn.AvgPool2d(2)]
        layers += [nn.Flatten(), nn.Linear(1024, 10)]
    for layer in layers:
        if hasattr(layer, "weight"):  # Strong enough for every layer to fire.
            nn.init.kaiming_normal_(layer.weight).data.mul_(1.5)
    return layers, (torch.rand(shape) < FIRING).float()


def by_layer(neurons: Maker, layers: list[nn.Module | None], over_time: Maker = SeqToANNContainer) -> nn.Module:
    return nn.Sequential(*(neurons() if layer is None else over_time(layer) for layer in layers))


def by_step(neurons: Maker, layers: list[nn.Module | None]) -> nn.Module:
    return Stepped(nn.Sequential(*(neurons() if layer is None else layer for layer in layers)))


def modes(step: Maker, whole: Maker | None = None) -> list[Callable[..., nn.Module]]:
    return [partial(by_step, step), partial(by_layer, whole or (lambda: Stepped(step())))]


LIBRARIES = {
    "NeuroDNN": [partial(by_layer, partial(nd.nn.LIF, 0.5), over_time=nd.nn.OverTime)],
    "SpikingJelly": modes(partial(jelly, "s"), partial(jelly, "m")),
    "snnTorch": modes(SnnTorchStep),
    "Norse": modes(NorseStep),
    "ReLU floor": [partial(by_layer, nn.ReLU)],
}


def run(model: nn.Module, x: Tensor) -> Tensor:
    functional.reset_net(model)
    model.zero_grad()
    x.grad = None
    out = model(x)
    out.sum(0).square().mean().backward()
    return out.detach()


def kept_bytes(model: nn.Module, x: Tensor) -> int:
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        functional.reset_net(model)
        model(x)
    given = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *([] if x.requires_grad else [x]))}
    return sum(storage.nbytes() for place, storage in kept.items() if place not in given)


def compare(name: str, rounds: int, clock: Callable[[], float]) -> None:
    """Rounds take the variants in turn, so that a busy moment does not fall on one of them."""
    variants, fastest = [], {}
    for library, builders in LIBRARIES.items():
        for build in builders:
            for channels_last in (False, True)[: 1 + (name == "cnn")]:
                layers, x = workload(name)
                model = build(layers)
                if channels_last:
                    model.to(memory_format=torch.channels_last)
                    x = x.movedim(2, -1).contiguous().movedim(-1, 2)
                variants.append((library, model, x))
    for round_ in range(rounds + 1):
        for library, model, x in variants:
            start = clock()
            out = run(model, x)
            seconds = clock() - start
            if round_ and seconds < fastest.get(library, (float("inf"),))[0]:
                fastest[library] = seconds, out
    memory = {library: min(kept_bytes(m, x) for own, m, x in variants if own == library) for library in LIBRARIES}
    print(f"\n{name:14}{'ms':>8}{'MB kept':>9}{'output differs':>16}")
    for library, (seconds, out) in fastest.items():
        gap = (out - fastest["NeuroDNN"][1]).norm() / out.norm()
        print(
            f"{library:14}{seconds * 1e3:8.1f}{memory[library] / 1e6:9.1f}", f"{gap:15.1%}" * (library != "ReLU floor")
        )
    peers = [library for library in LIBRARIES if library not in ("NeuroDNN", "ReLU floor")]
    speed = min(fastest[peer][0] for peer in peers) / fastest["NeuroDNN"][0]
    share = memory["NeuroDNN"] / min(memory[peer] for peer in peers)
    print(f"{speed:.2f}x the fastest peer (target {TARGETS[name]}), {share:.3f} of the least memory (target 0.5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cpu-time", action="store_true", help="For one thread on a busy machine.")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, batch {BATCH}")
    for name in arguments.workloads:
        compare(name, arguments.rounds, time.process_time if arguments.cpu_time else time.perf_counter)

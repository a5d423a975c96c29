"""The neuron as ordinary torch operations, for devices without fused kernels and for checking those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neurodnn.ir.neuron import FULL_DECAY, WEIGHT_UNIT, integrate
from neurodnn.nn.dynamics import SURROGATES, Neurons, Rules, charge, reset_size


def run_plain(x: Tensor, neurons: Neurons, rules: Rules, state: Tensor | None, steps: int) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. Every one of `neurons` is a tensor."""
    wide = torch.float64 if rules.voltage_limit else torch.promote_types(x.dtype, torch.float32)
    u, v, spike = x.new_zeros(3, *x.shape[1:], dtype=wide) if state is None else state.to(wide)
    outputs = []
    for received in x.to(wide).expand(steps, *x.shape[1:]):
        exact = _integer_step(u, v, spike, received, neurons, rules) if rules.voltage_limit else None
        u, v = charge(u, v, spike, received, neurons)
        if exact:
            u, v = exact[0] + (u - u.detach()), exact[1] + (v - v.detach())
        spike = torch.zeros_like(v)
        if rules.fires:
            spike = _spike(v - neurons.threshold, neurons.width, rules.surrogate)
            v = v - (spike if rules.through_reset else spike.detach()) * reset_size(v, neurons, int(rules.to_zero))
            if exact:
                v = exact[1] * (1 - spike.detach()) + (v - v.detach())
        outputs.append(spike if rules.fires else v)
        spike = spike if rules.through_reset else spike.detach()
    return torch.stack(outputs).to(x.dtype), torch.stack([u, v, spike])


@torch.no_grad()
def _integer_step(u: Tensor, v: Tensor, spike: Tensor, x: Tensor, neurons: Neurons, rules: Rules) -> list[Tensor]:
    u, v, bias = ((value * WEIGHT_UNIT).long() for value in (u, v, neurons.bias))
    current_decay, voltage_decay = (((1 - keep) * FULL_DECAY).long() for keep in neurons[:2])
    received = x.long() + (neurons.drive - neurons.subtract * spike).long()
    stepped = integrate(u, v, received, bias, (current_decay, voltage_decay), rules.voltage_limit)
    return [value.double() / WEIGHT_UNIT for value in stepped]


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor, width: Tensor, surrogate: str) -> Tensor:
        ctx.save_for_backward(excess, width)
        ctx.slope = SURROGATES[surrogate]
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        excess, width = ctx.saved_tensors
        return grad * ctx.slope(excess / width) / width, None, None


_spike: Callable[..., Tensor] = _Spike.apply

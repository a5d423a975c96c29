import itertools

import pytest
import torch

from neurodnn.nn.dynamics import SURROGATES, Neurons, Rules
from neurodnn.nn.fused import run_neurons
from neurodnn.nn.plain import run_plain


def both_ways(x, neurons, rules, state, steps):
    """Each path's outputs, and its gradients by every input."""
    leaves = [value.requires_grad_() for value in (x, *neurons[:-1], *([] if state is None else [state]))]
    for out, last in (run_neurons(x, neurons, rules, steps, state), run_plain(x, neurons, rules, state, steps)):
        torch.manual_seed(1)
        loss = (out * torch.randn(out.shape)).sum()
        if state is not None:
            loss = loss + (last * torch.randn(last.shape)).sum()
        grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        yield out, last if state is not None else None, grads


def assert_same(fused, plain):
    assert torch.equal(fused[0], plain[0])
    torch.testing.assert_close(fused[1], plain[1], check_dtype=False)
    for got, wanted in zip(fused[2], plain[2], strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4 * (wanted.abs().max().item() + 1e-6))


@pytest.mark.parametrize(
    "rules",
    [Rules(fires=False), *(Rules(True, *r) for r in itertools.product((True, False), SURROGATES, (True, False)))],
)
@pytest.mark.parametrize(("frames", "with_state"), [(6, True), (1, False)])
def test_fused_gradients_are_those_of_autograd(rules, frames, with_state):
    torch.manual_seed(0)
    x = torch.randn(frames, 3, 11, 7, 9).permute(0, 1, 4, 2, 3)
    neurons = Neurons(*(torch.rand(9, 1, 1) * 0.7 + 0.2 for _ in Neurons._fields))
    fused, plain = both_ways(x, neurons, rules, torch.rand(3, *x.shape[1:]) if with_state else None, 6)
    assert 0.05 < plain[0].clamp(0, 1).mean() < 0.95
    assert_same(fused, plain)


@pytest.mark.parametrize(("fires", "to_zero"), [(True, True), (True, False), (False, True)])
def test_the_integer_neuron_is_the_same_on_both_paths_and_on_many_threads(fires, to_zero):
    torch.manual_seed(0)
    x = torch.randint(-300, 400, (12, 9, 700)).float()
    keeps = (torch.randint(0, 4097, (700,)) / 4096 for _ in range(2))
    rest = (torch.randint(1, 200, (700,)).float() for _ in range(5))
    rules = Rules(fires, to_zero, surrogate="triangle", through_reset=True, voltage_limit=2**23 - 1)
    assert_same(*both_ways(x, Neurons(*keeps, *rest), rules, torch.zeros(3, 9, 700, dtype=torch.float64), 12))


def test_bfloat16_stays_bfloat16_and_fires_as_its_values_do():
    torch.manual_seed(0)
    x = torch.randn(5, 2, 40).bfloat16().requires_grad_()
    narrow, wide = (run_neurons(values, Neurons(), Rules())[0] for values in (x, x.float()))
    assert narrow.dtype == torch.bfloat16
    assert torch.equal(narrow.float(), wide)
    torch.testing.assert_close(*(torch.autograd.grad(spikes.sum(), x)[0] for spikes in (narrow, wide)))

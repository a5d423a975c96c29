from types import SimpleNamespace

import pytest
import torch
from gpus import compiled, operators, runner
from hypothesis import given, settings
from hypothesis import strategies as st

from neurodnn.nn import cuda
from neurodnn.nn.dynamics import SURROGATES, Neurons, Rules
from neurodnn.nn.fused import flags_of, run_neurons
from neurodnn.nn.plain import run_plain

PLACES = pytest.mark.parametrize("place", ["interpreter", "gpu"])
FIRES, SHAPES = st.sampled_from([True, True, False]), st.sampled_from(list(SURROGATES))
FLOAT = st.builds(Rules, FIRES, st.booleans(), SHAPES, st.booleans(), st.just(0))
INTEGER = FLOAT.map(lambda rules: rules._replace(to_zero=True, voltage_limit=2**23 - 1))


def case(rules, size=70, steps=5, still=False, with_state=True, summed=False, learns=True, dtype=torch.float32):
    """The backward operator's arguments."""
    torch.manual_seed(size)
    shape = 1 if still else steps, 3, size
    if rules.voltage_limit:
        x, state = torch.randint(-300, 400, shape), torch.randint(0, 2, (3, 3, size)).double()
        neurons = torch.cat([torch.randint(0, 4097, (2, size)) / 4096, torch.randint(1, 200, (5, size))])
    else:
        x, state, neurons = torch.randn(shape), torch.rand(3, 3, size), torch.rand(7, size) * 0.7 + 0.2
    state = state if with_state else torch.empty(0, 0, 0)
    by_out, flags = torch.randn(1 if summed else steps, 3, size).to(dtype), [*flags_of(rules), int(learns)]
    return x.to(dtype), neurons, state, steps, flags, by_out, torch.randn_like(state)


def autograd(rules, x, neurons, state, steps, flags, by_out, by_last):
    leaves = x, neurons, state = [values.clone().requires_grad_() for values in (x, neurons, state)]
    out, last = run_plain(x, Neurons(*neurons), rules, state if state.numel() else None, steps)
    last = last if state.numel() else state
    loss = (out * by_out).sum() + (last * by_last).sum()
    by_x, by_neurons, by_state = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return out, last, by_x, by_neurons * flags[-1], by_state


def assert_agrees(place, rules, arguments, tolerance=1e-4):
    got = runner(place)(operators, *arguments, "cuda" if place == "gpu" else "cpu")
    wanted = autograd(rules, *arguments)
    assert torch.equal(got[0], wanted[0])
    for ours, theirs in zip(got, wanted, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=tolerance * (scale + 1e-6))
    return got[0]


@PLACES
@settings(max_examples=40)
@given(FLOAT | INTEGER, st.sampled_from([1, 37, 64, 200]), st.integers(1, 6), st.tuples(*[st.booleans()] * 4))
def test_kernels_give_the_spikes_and_gradients_of_autograd(place, rules, size, steps, options):
    assert_agrees(place, rules, case(rules, size, steps, *options))


@PLACES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_fires_as_its_values_do(place, dtype):
    spikes = assert_agrees(place, Rules(), case(Rules(), dtype=dtype), tolerance=1e-2)
    assert 0.05 < spikes.float().mean() < 0.95


@PLACES
def test_values_that_all_neurons_share_may_come_unexpanded(place):
    x, neurons, *rest = case(Rules())
    assert_agrees(place, Rules(), (x, neurons[:, :1].expand_as(neurons), *rest))


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        (Rules(), {"with_state": False, "learns": False}),
        (Rules(True, False, "fast_sigmoid", True), {"dtype": torch.bfloat16}),
        (Rules(surrogate="triangle", voltage_limit=2**23 - 1), {"still": True}),
        (Rules(False, surrogate="box"), {"summed": True, "dtype": torch.float16}),
    ],
)
def test_kernels_compile_for_an_h100_without_spills(rules, options):
    kernels = runner("compiler")(compiled, operators, *case(rules, 512, **options))
    assert [(kernel.name, kernel.spilled_bytes) for kernel in kernels] == [("forward", 0), ("backward", 0)]
    assert all("ld.global.v4" in kernel.ptx for kernel in kernels)


def test_only_the_opt_in_chooses_the_kernels(monkeypatch):
    on_gpu = SimpleNamespace(is_cuda=True, dtype=torch.float32)
    monkeypatch.delenv(cuda.OPT_IN, raising=False)
    assert not cuda.chosen(on_gpu)
    monkeypatch.setenv(cuda.OPT_IN, "1")
    assert cuda.chosen(on_gpu)
    assert not cuda.chosen(torch.zeros(1))
    assert not cuda.chosen(SimpleNamespace(is_cuda=True, dtype=torch.float64))


def test_the_operators_dispatch_to_the_kernels_on_a_gpu():
    for name in ("neurodnn::neurons", "neurodnn::neurons_backward"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")


def test_layers_train_alike_on_a_gpu_with_and_without_the_kernels(monkeypatch):
    runner("gpu")
    torch.manual_seed(0)
    x = torch.randn(6, 3, 5, 7, 9, device="cuda").permute(0, 1, 4, 2, 3).requires_grad_()
    keep, results = torch.rand(9, 1, 1, device="cuda", requires_grad=True), []
    for choice in "01":
        monkeypatch.setenv(cuda.OPT_IN, choice)
        spikes, _ = run_neurons(x, Neurons(keep_voltage=keep), Rules())
        results.append([spikes, *torch.autograd.grad(spikes.sum(), (x, keep))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)

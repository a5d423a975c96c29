import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from neurodnn.nn import OverTime


def results(model, x):
    out = model(x)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    return out, torch.autograd.grad(out, [x, *model.parameters()], weights)


def kept_bytes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t):
        model(x)
    return sum(sizes)


@settings(max_examples=12)
@given(st.integers(130, 300), st.integers(63, 200), st.sampled_from([0, 0.1, 0.6]), st.booleans(), st.integers(1, 3))
def test_a_linear_layer_over_time_gives_its_own_results_at_any_activity(inputs, outputs, activity, bias, threads):
    torch.manual_seed(0)
    layer, before = nn.Linear(inputs, outputs, bias), torch.get_num_threads()
    x = (torch.randn(37, 19, inputs) * (torch.rand(37, 19, inputs) < activity)).transpose(0, 1).requires_grad_()
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(results(OverTime(layer), x), results(layer, x), rtol=1e-4, atol=1e-4)
    finally:
        torch.set_num_threads(before)
    assert (kept_bytes(OverTime(layer), x) - layer.weight.nbytes < x.nbytes / 4) == (activity < 0.2)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pools_give_their_own_gradients_without_keeping_their_input(pool, layout):
    x = torch.randn(6, 3, 7, 7).contiguous(memory_format=layout).requires_grad_()
    timed = lambda frames: OverTime(pool)(frames.unflatten(0, (2, 3))).flatten(0, 1)  # noqa: E731
    timed.parameters = list
    torch.testing.assert_close(results(timed, x), results(pool, x))
    assert kept_bytes(timed, x) < x.nbytes <= kept_bytes(pool, x)


def test_hooks_still_run():
    layer = prune.l1_unstructured(nn.Linear(200, 200), "weight", 0.5)
    layer.weight_orig.data.zero_()
    out = OverTime(layer)((torch.rand(20, 10, 200) < 0.1).float())
    assert torch.equal(out, layer.bias.expand_as(out))

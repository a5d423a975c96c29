"""`run_neurons`, and the fused kernels as torch custom operators."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurodnn.ir.linear import Array
from neurodnn.nn import cuda
from neurodnn.nn.dynamics import SURROGATES, Neurons, Rules
from neurodnn.nn.plain import run_plain
from neurodnn.nn.threads import parts_for, share

_HUGE_BYTES, _LINE_BYTES = 1 << 22, 64


def run_neurons(
    x: Tensor, neurons: Neurons, rules: Rules, steps: int | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Run `[time, N, ...]`, or one frame for `steps` steps.

    A `state` is the current, voltage and last spike, `[3, N, ...]`. If one is given, the new one is returned.
    """
    steps = steps or len(x)
    wide = torch.promote_types(x.dtype, torch.float32)
    neurons = Neurons(*(_tensor(value, wide, x.device) for value in neurons))
    if not (cuda.chosen(x) or (x.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16))):
        out, last = run_plain(x, neurons, rules, state, steps)
        return out, None if state is None else last
    # The kernels read a sample in the order of its memory, so that channels-last layers need no copy.
    order = [0, 1, *sorted(range(2, x.ndim), key=x.stride, reverse=True)]
    shape, back = [x.shape[axis] for axis in order[1:]], [order.index(axis) for axis in range(x.ndim)]

    def flat(values: Tensor) -> Tensor:
        return values.permute(order).reshape(*values.shape[:2], -1).contiguous()

    # Values that all neurons share are spread out only inside the operators, so that the backward pass keeps no copies.
    sample = x.shape[2:] if any(value.ndim for value in neurons) else [1] * (x.ndim - 2)
    table = torch.stack([value.expand(1, 1, *sample).permute(order) for value in neurons]).flatten(1)
    table = table.expand(-1, math.prod(x.shape[2:]))
    first = x.new_empty(0, 0, 0, dtype=wide) if state is None else flat(state)
    out, last = _forward(flat(x), table, first, steps, flags_of(rules))
    return out.view(steps, *shape).permute(back), None if state is None else last.view(3, *shape).permute(back)


def _tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filling in a number, unlike copying it, does not make a GPU wait."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    return torch.as_tensor(value, dtype=dtype, device=device)


def flags_of(rules: Rules) -> list[int]:
    return [*map(int, rules._replace(surrogate=list(SURROGATES).index(rules.surrogate)))]  # type: ignore[arg-type]


@torch.library.custom_op("neurodnn::neurons", mutates_args=(), device_types="cpu")
def _forward(x: Tensor, neurons: Tensor, state: Tensor, steps: int, flags: list[int]) -> tuple[Tensor, Tensor]:
    from neurodnn.nn import kernels  # numba is slow to import

    out, last = _empty((steps, *x.shape[1:]), x.dtype), torch.empty_like(state)
    arguments = _array(x), _array(neurons.contiguous()), np.array([*flags, 0]), _array(state), _array(out), _array(last)
    share(kernels.forward, kernels.forward_in_parallel, parts_for(out.numel()), arguments)
    return out, last


@_forward.register_fake
def _outputs(x: Tensor, neurons: Tensor, state: Tensor, steps: int, flags: list[int]) -> tuple[Tensor, Tensor]:
    return x.new_empty(steps, *x.shape[1:]), torch.empty_like(state)


@torch.library.custom_op("neurodnn::neurons_backward", mutates_args=(), device_types="cpu")
def _backward(
    x: Tensor, neurons: Tensor, state: Tensor, steps: int, flags: list[int], by_out: Tensor, by_last: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from neurodnn.nn import kernels

    parts = parts_for(steps * x[0].numel())
    by_x, by_state = _empty(x.shape, x.dtype), torch.empty_like(state)
    by_neurons = neurons.new_zeros(parts, *neurons.shape)
    given = _array(x), _array(neurons.contiguous()), np.array(flags), _array(state), steps
    arguments = *given, *map(_array, (by_out, by_last, by_x, by_neurons, by_state))
    share(kernels.backward, kernels.backward_in_parallel, parts, arguments)
    return by_x, by_neurons.sum(0), by_state


@_backward.register_fake
def _gradients(x: Tensor, neurons: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(x), neurons.new_empty(neurons.shape), torch.empty_like(state)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.steps, ctx.flags = inputs[3:]


def _differentiate(ctx: Any, by_out: Tensor, by_last: Tensor) -> tuple[Tensor | None, ...]:
    # A sum over time sends the same gradient to every step.
    by_out = by_out[:1] if by_out.stride(0) == 0 else by_out
    flags = [*ctx.flags, int(ctx.needs_input_grad[1])]
    return *_backward(*ctx.saved_tensors, ctx.steps, flags, by_out.contiguous(), by_last.contiguous()), None, None


_forward.register_autograd(_differentiate, setup_context=_keep)
_forward.register_kernel("cuda", cuda.forward)
_backward.register_kernel("cuda", cuda.backward)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy, unlike torch, asks for huge pages. Faulting in small ones takes longer than the kernels do."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    spare = np.empty(size + _LINE_BYTES, np.uint8)
    storage = torch.from_numpy(spare[-spare.ctypes.data % _LINE_BYTES :][:size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def _array(values: Tensor) -> Array:
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).detach().numpy()

"""Neurons that receive their own last spikes, and so must be run a step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from neurodnn.errors import NeuroDNNError
from neurodnn.nn.dynamics import Neurons, Rules
from neurodnn.nn.fused import flags_of, run_neurons
from neurodnn.nn.sparse import is_matrix


def run_recurrent(
    x: Tensor, neurons: Neurons, rules: Rules, feedback: Callable[[Tensor], Tensor], state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `run_neurons`, with `feedback(last spikes)` added to each step's input."""
    if state is None:
        state = x.new_zeros(3, *x.shape[1:], dtype=torch.promote_types(x.dtype, torch.float32))
    if isinstance(feedback, nn.Linear) and is_matrix(feedback, x) and feedback.weight.shape == x.shape[2:] * 2:
        table = torch.stack([torch.as_tensor(value, dtype=x.dtype).expand(x.shape[2]) for value in neurons])
        x = x if feedback.bias is None else x + feedback.bias
        out, last = _dense(x, feedback.weight, table, state, flags_of(rules))
    else:
        spikes, outputs, last = state[2].to(x.dtype), [], state
        for frame in x:
            fired, after = run_neurons((frame + _fed(feedback, spikes))[None], neurons, rules, state=last)
            assert after is not None
            spikes, last = fired[0], after
            outputs.append(spikes)
        out = torch.stack(outputs)
    # The kernels' own record of the last spikes passes no gradient.
    return out, torch.cat([last[:2], out[-1:]])


def _fed(feedback: Callable[[Tensor], Tensor], spikes: Tensor) -> Tensor:
    try:
        return feedback(spikes).expand_as(spikes)
    except RuntimeError as error:
        raise NeuroDNNError(
            f"The recurrent connections do not map spikes {list(spikes.shape)} to currents of that shape: {error}. "
            "Give them as many inputs and outputs as there are neurons."
        ) from error


class _Dense(torch.autograd.Function):
    """One matrix product and one kernel call a step, with no autograd graph between them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, neurons: Tensor, state: Tensor, flags: list[int]
    ) -> tuple[Tensor, Tensor]:
        from neurodnn.nn import kernels  # numba is slow to import

        received, out, states = x.clone(memory_format=torch.contiguous_format), x.new_empty(x.shape), _steps(state, x)
        states[0] = state
        inputs, table, kept, outputs = (values.detach().numpy() for values in (received, neurons, states, out))
        rules, sent = np.array([*flags, 0]), weight.T.contiguous()
        for step, (frame, last) in enumerate(zip(received, states[:, 2], strict=False)):
            frame.addmm_(last, sent)
            now = slice(step, step + 1)
            kernels.forward(0, 1, inputs[now], table, rules, kept[step], outputs[now], kept[step + 1])
        ctx.save_for_backward(received, weight, neurons, states)
        ctx.flags = flags
        return out, states[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_out: Tensor, by_last: Tensor) -> tuple[Tensor | None, ...]:
        from neurodnn.nn import kernels

        received, weight, neurons, states = ctx.saved_tensors
        by_out, by_x = by_out.clone(memory_format=torch.contiguous_format), torch.empty_like(received)
        by_state, by_neurons = by_last.clone(memory_format=torch.contiguous_format), torch.zeros_like(neurons)[None]
        inputs, table, kept, given, found, later, learned = (
            values.detach().numpy() for values in (received, neurons, states, by_out, by_x, by_state, by_neurons)
        )
        rules = np.array([*ctx.flags, ctx.needs_input_grad[2]])
        for step, by_frame, by_sent in reversed(
            list(zip(range(len(by_x)), by_x, [by_state[2], *by_out], strict=False))
        ):
            now = slice(step, step + 1)
            kernels.backward(
                0, 1, inputs[now], table, rules, kept[step], 1, given[now], later, found[now], learned, later
            )
            by_sent.addmm_(by_frame, weight)
        by_weight = by_x.flatten(0, 1).T @ states[:-1, 2].flatten(0, 1)
        return by_x, by_weight, by_neurons[0], by_state, None


_dense: Callable[..., tuple[Tensor, Tensor]] = _Dense.apply


def _steps(state: Tensor, x: Tensor) -> Tensor:
    """Room for the state before each step, and after the last."""
    return state.new_empty(len(x) + 1, *state.shape)

"""How a spiking model takes and gives time, found by running it, and the same model with the batch axis first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neurodnn.data.layout import fitted, offered_shapes
from neurodnn.data.sources import as_data, sample
from neurodnn.data.split import Data
from neurodnn.data.trains import are_scaled_counts, arrays_of, counted, train_split
from neurodnn.errors import NeuroDNNError, first_line
from neurodnn.ir.linear import Shape
from neurodnn.ir.validate import MAX_STEPS
from neurodnn.nn.synapses import Timed


@dataclass(frozen=True)
class Form:
    """A model runs for `steps` on samples of `shape`, whose first axis it may want before the batch's.

    A model that `repeats` takes trains, and is given a still sample on every step. `summed` has each output's time
    axis, if it has one. `time_axis` is where the caller's arrays have time. Data that `counts` spikes came as bytes.
    """

    shape: Shape
    steps: int = 0
    time_first: bool = False
    repeats: bool = False
    summed: tuple[int | None, ...] = ()
    time_axis: int = 1
    counts: bool = False

    def shaped(self, data: Data) -> Data:
        train, test = (split and fitted(split, self.shape) for split in (data.train, data.test))
        assert train
        return Data(counted(train), test and counted(test)) if self.counts else Data(train, test)

    def given(self, x: Tensor) -> Tensor:
        """`[N, *shape]` as the model takes it."""
        return x.expand(self.steps, *x.shape) if self.repeats else x.transpose(0, 1) if self.time_first else x

    def taken(self, outputs: list[Tensor]) -> list[Tensor]:
        """The model's outputs as `[N, ...]`."""
        pairs = [(out, axis) for out, axis in zip(outputs, self.summed, strict=True) if out.ndim or len(outputs) == 1]
        # Trains of hidden spikes, and penalties on them, may come beside the scores.
        return [out for out, axis in pairs if axis is None] or [out.sum(axis) for out, axis in pairs]


class BatchFirst(nn.Module):
    """A spiking model as the training loop takes any other."""

    def __init__(self, model: nn.Module, form: Form) -> None:
        super().__init__()
        self.model, self.form = model, form

    def forward(self, x: Tensor) -> Any:
        out = self.model(self.form.given(x))
        return self.form.taken([out])[0] if isinstance(out, Tensor) else out


def batch_first(model: nn.Module, data: Any) -> tuple[nn.Module, Data]:
    """Any model and its data, as the training loop takes them. `as_written` gives the model back."""
    if not is_spiking(model):
        return model, as_data(data)
    form, shaped = read_for(model, data)
    return BatchFirst(model, form), shaped


def as_written(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, BatchFirst) else model


def is_spiking(model: nn.Module) -> bool:
    return any(isinstance(module, Timed) for module in model.modules())


@contextmanager
def standing_in(model: nn.Module, run: Callable[..., tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Have `run(layer, x, state)` do the work of each layer that knows time, be it called or streamed."""
    layers = [module for module in model.modules() if isinstance(module, Timed)]
    try:
        for layer in layers:
            vars(layer)["run"] = partial(run, layer)
        yield
    finally:
        for layer in layers:
            del vars(layer)["run"]


def read_for(
    model: nn.Module, data: Any, steps: int | None = None, read: Callable[[Any], Data] = as_data
) -> tuple[Form, Data]:
    """The model's form, and `data` as samples of its shape. `model` is left in eval mode.

    Arrays are read as the model takes them, unless their labels say otherwise. Data sets have the batch axis first.
    """
    (x, y), forms, whole = arrays_of(data), list[Form](), None
    labels = len(y) if hasattr(y, "__len__") else None
    # One train of another length than was asked for is rather a batch of grey pictures.
    if x is not None and x.ndim > 1 and labels in (None, x.shape[1]) and (x.shape[1] > 1 or steps in (None, len(x))):
        forms.append(Form((x.shape[0], *x.shape[2:]), time_first=True, time_axis=0))
    literal = forms[0] if forms else None
    if not forms or labels in (None, len(x)):
        whole = read(data)
        shapes = offered_shapes(whole.train)
        forms = [*map(Form, shapes), *forms]
        forms += [Form(shape, time_first=True, time_axis=int(x is not None)) for shape in shapes]
        forms += [Form(shape, steps or 1, repeats=True) for shape in shapes]
    form = _first_that_runs(model.eval(), forms, literal, steps)
    if whole is None or (x is not None and form.time_axis == 0):
        whole = Data(train_split(x, y, 0))
    form = replace(form, counts=are_scaled_counts(sample(whole.train, 64).x))
    return form, form.shaped(whole)


def _first_that_runs(model: nn.Module, forms: list[Form], literal: Form | None, steps: int | None) -> Form:
    failures, lengths = dict[bool, Exception](), list[int]()
    for form in forms:
        # An axis of length 1 is time only if the caller put it first.
        if (form.time_first and form.shape[0] == 1 and form is not literal) or (form.repeats and lengths):
            continue
        long = form.time_first and form.shape[0] > MAX_STEPS
        try:
            found = _tried(model, replace(form, shape=(2, *form.shape[1:])) if long else form)
        except Exception as error:  # The user's own code may raise anything.
            failures.setdefault(form.time_first, error)
            continue
        if found and (long or found.steps > MAX_STEPS):
            raise NeuroDNNError(f"The trains have more than {MAX_STEPS} steps. Give shorter ones, as [time, N, ...].")
        if found and form.repeats and not steps:
            raise NeuroDNNError(
                f"The model takes trains [time, N, ...], but the samples, of shape {form.shape}, have no time axis. "
                "Encode them, as `nn.rate` does, or repeat them inside the model; to convert, steps=N repeats them too."
            )
        if found and steps in (None, found.steps):
            return found
        lengths += [found.steps] if found else []
    if lengths:
        raise NeuroDNNError(f"The model runs for {lengths[0]} steps on this data, not {steps}. Leave out steps.")
    cause = next((f": {first_line(error)}" for error in reversed(failures.values())), "")
    raise NeuroDNNError(
        f"The model's spiking layers get no [time, N, ...] from samples of shape {forms[0].shape}{cause}. "
        "Give data in the shape that it was trained on."
    )


@torch.no_grad()
def _tried(model: nn.Module, form: Form) -> Form | None:
    """The whole form, if the model's first spiking layer finds the batch on its second axis."""
    batch = next(size for size in range(7, 99, 2) if size not in (*form.shape, form.steps))
    seen: list[Shape] = []

    def spy(layer: Any, x: Tensor, state: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
        seen.append(x.shape)
        if x.shape[1] % batch and len(seen) == 1:
            raise _Elsewhere
        return type(layer).run(layer, x, state, **options)  # type: ignore[no-any-return]

    like = next((value for value in model.parameters() if value.is_floating_point()), torch.empty(0))
    try:
        with standing_in(model, spy):
            result = model(form.given(like.new_zeros(batch, *form.shape)))
    except _Elsewhere:
        return None
    if not seen:
        return None
    steps, outputs = seen[0][0], result if isinstance(result, list) else [result]
    return replace(
        form, steps=steps, summed=tuple(_time_axis(getattr(out, "shape", ()), steps, batch) for out in outputs)
    )


class _Elsewhere(Exception):
    """The batch is not where the layers need it."""


def _time_axis(shape: Shape, steps: int, batch: int) -> int | None:
    if shape[1:2] == (batch,) and (shape[0] != batch or (steps == batch and len(shape) > 2)):
        return 0
    return 1 if shape[:2] == (batch, steps) and len(shape) > 2 else None

"""`fit`: the one training loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from neurodnn.data.split import Data, Indices
from neurodnn.errors import NeuroDNNError
from neurodnn.files import claim_folder
from neurodnn.progress import task as progress_bar
from neurodnn.training.augment import augment
from neurodnn.training.checkpoints import Position, State, origin_of
from neurodnn.training.evaluate import Score, evaluate
from neurodnn.training.history import Epoch, draw_curves, write_log
from neurodnn.training.hooks import Annealed, Settling
from neurodnn.training.objective import Objective, Teacher
from neurodnn.training.optimisers import learning_rate, make_optimiser, make_scheduler
from neurodnn.training.probe import device_of, fastest_layout, output_of, running
from neurodnn.training.ranks import launch, share_buffers, summed
from neurodnn.training.samples import some_inputs, survey, validation_cut
from neurodnn.training.seeding import reseed, seeded
from neurodnn.training.settings import Training
from neurodnn.training.stored import copied
from neurodnn.training.tasks import Task, find_task

CHECKPOINT, LOG, CURVES = "checkpoint.safetensors", "metrics.csv", "curves.png"

# Reading the loss makes a GPU and the other ranks wait, so it is read only this many steps apart.
_STRIDE = 16


@dataclass(frozen=True)
class Fit:
    """A model in eval mode with the weights of `best_epoch`, and their validation `score` if there was a cut."""

    model: nn.Module
    history: tuple[Epoch, ...]
    best_epoch: int
    score: Score | None
    task: Task


def fit(
    model: nn.Module,
    data: Data,
    settings: Training,
    *,
    folder: Path | None = None,
    teacher: nn.Module | None = None,
    auxiliary: Sequence[float] = (),
    description: str = "Training",
) -> Fit:
    """Train `model` in place on `data.train`, resuming from `folder` if this run has been there before.

    `auxiliary` holds the weights of deep supervision's heads, which never become part of the model.
    """
    device, home = launch(settings).device, device_of(model)
    try:
        with seeded(settings.seed, device), torch.enable_grad():
            run = _Run(model.to(device), data, settings, teacher, auxiliary, folder)
            with progress_bar(description, run.steps) as advance:
                advance(run.state.position.step)
                while not run.state.position.finished:
                    run.learn_epoch(advance)
                    run.close_epoch()
            return run.result()
    finally:
        model.zero_grad()
        model.to(home)


class _Run:
    def __init__(
        self,
        model: nn.Module,
        data: Data,
        settings: Training,
        teacher: nn.Module | None,
        auxiliary: Sequence[float],
        folder: Path | None,
    ) -> None:
        self.model, self.settings, self.folder, self.fabric = model, settings, folder, launch(settings)
        self.learn, self.validation = validation_cut(data, settings)
        self.batches = math.ceil(len(self.learn) / settings.batch_size)
        self.steps = self.batches * settings.epochs
        if len(self.learn) // self.batches < self.fabric.world_size:
            raise NeuroDNNError("A batch has fewer samples than there are devices. Raise `batch_size`.")
        self.annealed = [module for module in model.modules() if isinstance(module, Annealed)]

        found, x = survey(data.train, bool(folder)), some_inputs(self.learn, 2, self.fabric.device)
        self.task = find_task(output_of(model, x), found.labels, settings.loss)
        taught = None
        if teacher is not None:
            teacher = copy.deepcopy(teacher).to(x.device).requires_grad_()
            taught = Teacher(teacher, find_task(output_of(teacher, x), found.labels, self.task.loss))
            if taught.task.outputs != self.task.outputs:
                raise NeuroDNNError("The teacher and the model differ in their outputs. Choose another teacher.")
        models = [model] if teacher is None else [model, teacher]
        layouts = {fastest_layout(each, x) for each in models}
        self.layout = layouts.pop() if len(layouts) == 1 else torch.contiguous_format

        objective = Objective(model, self.task, settings, x, taught, auxiliary)
        optimiser = make_optimiser(objective, settings)
        self.state = State(objective, optimiser, make_scheduler(optimiser, settings, self.steps), Position(), {})
        if folder:
            self.origin = origin_of(models, settings, found.digest)
            if self.fabric.is_global_zero:
                claim_folder(folder, (CHECKPOINT, LOG, CURVES))
            self.fabric.barrier()
            if (folder / CHECKPOINT).exists():
                self.state.restore(folder / CHECKPOINT, self.origin)
        self.saved_at = time.monotonic()
        self.objective = self.fabric.strategy.setup_module(objective)

    def learn_epoch(self, advance: Callable[[int], None]) -> None:
        """Take the steps that remain of the current epoch. Its batches differ in size by one sample at most."""
        position, rank, ranks = self.state.position, self.fabric.global_rank, self.fabric.world_size
        epoch, done = divmod(position.step, self.batches)
        random = np.random.default_rng([self.settings.seed, epoch + 1])
        batches = np.array_split(random.permutation(len(self.learn)), self.batches)
        seeds = random.integers(1 << 32, size=(self.batches, ranks))[:, rank].tolist()
        if not done:
            position.loss_sum, position.learning_rate = 0.0, self.state.optimiser.param_groups[0]["lr"]
        self.objective.train()
        for first in range(done, self.batches, _STRIDE):
            stride = range(first, min(first + _STRIDE, self.batches))
            losses = [self._step(batches[batch][rank::ranks], seeds[batch]) for batch in stride]
            total, loss = summed(self.fabric, torch.stack(losses).sum(0)).tolist()
            if not math.isfinite(total):
                self._stop_diverged("the loss")
            position.loss_sum += loss / ranks
            advance(len(stride))
            if stride.stop < self.batches and time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds:
                self._save()

    def close_epoch(self) -> None:
        """Validate, keep the weights if they are the best so far, and decide whether to stop."""
        position, score = self.state.position, None
        self._anneal(position.step)
        share_buffers(self.fabric, self.model)
        if self.validation:
            score = evaluate(self.model, self.validation, self.task, self.fabric, self.layout)
        if self._broken_parameter() or (score and not math.isfinite(score.loss)):
            self._stop_diverged("the validation loss")
        epoch, loss = position.step // self.batches, position.loss_sum / self.batches
        validated = (score.loss, score.accuracy) if score else (None, None)
        position.history.append(Epoch(epoch, position.learning_rate, loss, *validated))

        settled = all(module.settled for module in self.model.modules() if isinstance(module, Settling))
        if settled and (not score or not position.best_score or score.beats(position.best_score)):
            position.best_epoch, position.best_score, self.state.best = epoch, score, copied(self.model.state_dict())
        stalled = position.best_epoch > 0 and epoch - position.best_epoch >= (self.settings.patience or math.inf)
        position.finished = stalled or epoch == self.settings.epochs
        if self.folder and self.fabric.is_global_zero:
            write_log(position.history, self.folder / LOG)
            if position.finished:
                draw_curves(position.history, position.best_epoch, self.folder / CURVES)
        self._save()

    def result(self) -> Fit:
        position = self.state.position
        if not position.best_epoch:
            raise NeuroDNNError("Training ended before the model had settled into its final form. Raise `epochs`.")
        self._anneal(position.best_epoch * self.batches)
        self.model.load_state_dict(self.state.best)
        return Fit(self.model.eval(), tuple(position.history), position.best_epoch, position.best_score, self.task)

    def _step(self, indices: Indices, seed: int) -> Tensor:
        """Learn from one batch, and return what was minimised and the task's own loss."""
        state, device = self.state, self.fabric.device
        reseed(seed, device)
        self._anneal(state.position.step)
        inputs, labels = self.learn.read(indices)
        assert labels is not None
        x = augment(torch.as_tensor(inputs, device=device), self.settings.augment).to(memory_format=self.layout)
        with running(x):
            total, loss = self.objective(x, self.task.targets(labels, device))
            state.optimiser.zero_grad()
            total.backward()
        state.optimiser.step()
        state.scheduler.step()
        state.position.step += 1
        return torch.stack([total.detach(), loss])

    def _anneal(self, step: int) -> None:
        for module in self.annealed:
            module.anneal(step / self.steps)

    def _stop_diverged(self, loss: str) -> NoReturn:
        broken = self._broken_parameter()
        raise NeuroDNNError(
            f"Training diverged by step {self.state.position.step}: {broken or loss} is not finite. Lower "
            f"`learning_rate` from {learning_rate(self.settings):g}, set `normalise`, or check the model for a "
            "division by zero or the logarithm of zero."
        )

    def _broken_parameter(self) -> str | None:
        return next((name for name, p in self.model.named_parameters() if not p.isfinite().all()), None)

    def _save(self) -> None:
        if self.folder and self.fabric.is_global_zero:
            self.state.save(self.folder / CHECKPOINT, self.origin)
        self.saved_at = time.monotonic()

"""Repeatable randomness that leaves the caller's random state as it was."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Dropout and the initialisers draw from torch's one global generator, so threads take turns.
_turn = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" else []
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    with _turn, torch.random.fork_rng(gpus), repeatable:
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` alone, which unlike `torch.manual_seed` is cheap enough for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)

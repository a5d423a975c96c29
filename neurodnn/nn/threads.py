"""Sharing a kernel's work among as many threads as torch uses. They are torch's own, where both run on OpenMP."""

import os
from collections.abc import Callable
from threading import Lock
from typing import Any

import torch

# Below this many values, starting threads costs more than it saves.
_PARALLEL_VALUES = 1 << 16
# numba's threads serve one caller at a time, and do not survive a fork. Whoever cannot have them works alone.
_threads = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _threads.acquire(blocking=False))


def parts_for(values: int) -> int:
    return torch.get_num_threads() if values >= _PARALLEL_VALUES else 1


def share(alone: Callable[..., None], together: Callable[..., None], parts: int, arguments: tuple[Any, ...]) -> None:
    if parts == 1 or not _threads.acquire(blocking=False):
        return alone(0, 1, *arguments)
    try:
        return together(parts, arguments)
    finally:
        _threads.release()
        if torch.get_num_threads() != parts:  # numba sets OpenMP's count when it first starts its threads.
            torch.set_num_threads(parts)

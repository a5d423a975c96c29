"""The threads that kernels run on. They start on first use, and again in a forked child."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba

THREADS: int = numba.config.NUMBA_NUM_THREADS


def workers() -> ThreadPoolExecutor:
    return _pool(os.getpid())


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "neurodnn")

"""Progress bars on stderr. The library is silent unless its caller asks for them."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Draw a bar for every task that starts inside the block."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True)) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances this task's bar by a number of units. A task within another leaves no bar."""
    display = _display.get()
    if display is None:
        yield lambda units: None
        return
    inner, bar = not display.finished, display.add_task(description, total=total)
    try:
        yield lambda units: display.advance(bar, units)
        display.update(bar, total=1, completed=1)
    finally:
        if inner:
            display.remove_task(bar)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    """Yield `items`, advancing a bar by one for each."""
    with task(description, len(items) if isinstance(items, Sized) else None) as advance:
        for item in items:
            yield item
            advance(1)

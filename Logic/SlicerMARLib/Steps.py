"""Long work is a generator, so that the window can respond between its steps."""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[bool, None, T]
"""It yields WORKING when the next step is ready, and WAITING when that depends on the worker process."""
WORKING, WAITING = True, False


def atOnce(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value

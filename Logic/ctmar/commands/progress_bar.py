"""Progress on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from ctmar.api import Progress


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """A `progress` callback. Its bar appears with the first slice to correct, so that a refusal stays one line."""
    with ExitStack() as stack:
        bar = None

        def show(done: int, total: int) -> None:
            nonlocal bar
            if total == 0:
                return
            if bar is None:
                seconds_between_updates = 0.1 if sys.stderr.isatty() else 5
                bar = stack.enter_context(
                    tqdm(desc=title, total=total, unit="slice", mininterval=seconds_between_updates)
                )
            bar.update(done - bar.n)

        yield show

"""Spreading work over processes."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

import torch

from ctmar.errors import MarError

Item = TypeVar("Item")
_QUEUED = 8  # For each worker. A million cases are not all submitted at once.

_common: tuple[Any, ...]


def _start(common: tuple[Any, ...]) -> None:
    global _common
    _common = common
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.


def _do(work: Callable[..., None], item: Item) -> Item:
    work(item, *_common)
    return item


def in_workers(work: Callable[..., None], items: Iterable[Item], workers: int, *common: Any) -> Iterator[Item]:
    """Call `work(item, *common)`, and yield each item, in order, once it is done. `common` is sent only once."""
    pool, waiting = ProcessPoolExecutor(workers, initializer=_start, initargs=(common,)), iter(items)
    try:
        running = deque(pool.submit(_do, work, item) for item in islice(waiting, _QUEUED * workers))
        while running:
            yield running.popleft().result()
            running.extend(pool.submit(_do, work, item) for item in islice(waiting, 1))
    except BrokenProcessPool as error:
        raise MarError("A worker was killed, perhaps for lack of memory. Run again, with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)

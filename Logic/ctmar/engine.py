"""Correcting the slices of a volume that hold metal: side by side on a CPU, in batches on a GPU."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ctmar.devices import choose_device
from ctmar.errors import MarError
from ctmar.filters import artifact_size
from ctmar.names import network_title
from ctmar.networks import weights as weight_files
from ctmar.networks.model import Model
from ctmar.planes import describe
from ctmar.planes.guidance import AIR_HU, li_change, nmar_change
from ctmar.result import FULL_ATTENTION_HU, cast_like
from ctmar.volume.field import Box, feather, find_box, find_padding

CLASSICAL = {"li": li_change, "nmar": nmar_change}
HU_RANGE = (-8000.0, 30000.0)
GPU_BATCH_PIXELS = 16 * 512 * 512
MOST_WORKERS = 8  # Each holds one slice's feature maps, so this bounds memory.

Batch = list[tuple[int, Box]]


class Engine:
    """One method, with its weights, on one device."""

    def __init__(self, method: str, weights: str | os.PathLike[str] | None = None, device: str = "auto") -> None:
        self.method = method
        self.device, _ = choose_device(device)
        self.notes: list[str] = []
        self.model: Model | None = None
        self.weights_name: str | None = None
        self.network: str | None = None
        self.batch_pixels = GPU_BATCH_PIXELS
        self.precision = torch.float16 if self.device.type == "cuda" else torch.float32
        if method not in CLASSICAL:
            path = weight_files.shipped(method) if weights is None else Path(weights)
            self.model = weight_files.load(path).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.method = self.model.method  # The weights decide which network runs.
            self.network = network_title(self.model.spec.architecture, self.model.uses_graphs)
            self.weights_name = f"{path.name} (sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]})"
        elif weights is not None:
            raise MarError(f"The method {method!r} takes no weights. Choose graphmar or marmamba, or leave them out.")

    @property
    def attention_name(self) -> str:
        return "predicted artifact" if self.model and self.model.predicts_artifact else "size of the correction"

    def correct(
        self, hu: np.ndarray, metal: np.ndarray, progress: Callable[[int, int], None] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corrected copy of (slices, rows, columns), and its attention."""
        corrected, attention = hu.copy(), np.zeros(hu.shape, np.float32)
        slices = [(int(index), find_box(hu[index], metal[index])) for index in np.flatnonzero(metal.any(axis=(1, 2)))]

        def work(batch: Batch) -> int:
            self._correct_batch(batch, hu, metal, corrected, attention)
            return len(batch)

        done = 0
        if progress:
            progress(0, len(slices))
        with closing(self._on_gpu(slices, work) if self.device.type == "cuda" else _on_cpu(slices, work)) as counts:
            for count in counts:
                done += count
                if progress:
                    progress(done, len(slices))
        return corrected, attention

    def _on_gpu(self, slices: Batch, work: Callable[[Batch], int]) -> Generator[int, None, None]:
        by_size = defaultdict(list)
        for index, (rows, columns) in slices:
            by_size[rows.stop - rows.start, columns.stop - columns.start].append((index, (rows, columns)))
        for (height, width), waiting in by_size.items():
            while waiting and self.device.type == "cuda":
                count = min(len(waiting), max(1, self.batch_pixels // (height * width)))
                try:
                    yield work(waiting[:count])
                    del waiting[:count]
                except torch.cuda.OutOfMemoryError:
                    self._retreat(count, height * width)
            yield from _on_cpu(waiting, work)

    def _retreat(self, count: int, pixels: int) -> None:
        """After running out of GPU memory: halve the batch or, at one slice, move to the CPU."""
        self.batch_pixels = count // 2 * pixels
        if count == 1:
            self.device, self.precision = torch.device("cpu"), torch.float32
            if self.model:
                self.model.cpu()
            self.notes.append("The GPU ran out of memory, so the work was finished on the CPU.")

    @torch.inference_mode()
    def _correct_batch(
        self, batch: Batch, hu: np.ndarray, metal: np.ndarray, corrected: np.ndarray, attention: np.ndarray
    ) -> None:
        before = np.stack([hu[index][box] for index, box in batch], dtype=np.float32, casting="unsafe")
        masks = np.stack([metal[index][box] for index, box in batch])
        padding = np.stack([find_padding(hu[index])[box] for index, box in batch])
        fade = np.stack([feather(box, hu.shape[1:]) for _, box in batch])
        original, mask, outside, weight = (
            torch.from_numpy(part).to(self.device)[:, None] for part in (before, masks, padding, fade)
        )
        after, size = self._predict(original.masked_fill(outside, AIR_HU).clamp(*HU_RANGE), masks)
        if not after.isfinite().all():
            raise MarError("The network's output is not finite. Check the weights, or try the CPU.")
        weight = weight * ~(mask | outside)
        change = (torch.maximum(after, original.clamp_max(AIR_HU)) - original) * weight
        size = artifact_size(change, mask) / FULL_ATTENTION_HU if size is None else size * weight
        size = size.clamp(0, 1).masked_fill(mask, 1).masked_fill(outside, 0)
        for (index, box), difference, share in zip(batch, change[:, 0].cpu().numpy(), size[:, 0].cpu().numpy()):
            values = cast_like(hu[index][box] + difference, hu.dtype)
            np.copyto(corrected[index][box], values, where=difference != 0)
            attention[index][box] = share

    def _predict(self, hu: Tensor, metal: np.ndarray) -> tuple[Tensor, Tensor | None]:
        if self.model is None:
            return hu + CLASSICAL[self.method](hu, torch.from_numpy(metal).to(hu.device)[:, None]), None
        prediction = self.model(describe(hu, metal, self.model.scaling.guided, self.model.uses_graphs), self.precision)
        return prediction.hu, prediction.attention if self.model.predicts_artifact else None


def _on_cpu(slices: Batch, work: Callable[[Batch], int]) -> Generator[int, None, None]:
    """Slices run side by side, which keeps cores busier than splitting each operation does."""
    threads = torch.get_num_threads()
    workers = min(threads, len(slices), MOST_WORKERS)
    if workers <= 1:
        yield from (work([one]) for one in slices)
        return
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    try:
        yield from pool.map(work, ([one] for one in slices))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

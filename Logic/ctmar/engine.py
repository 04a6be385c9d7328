"""Correcting the slices of a volume that hold metal: side by side on a CPU, in batches on a GPU."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctmar.devices import choose_device, is_out_of_memory
from ctmar.errors import MarError
from ctmar.filters import artifact_size
from ctmar.metal.trace import edge_share, trace_of
from ctmar.names import network_title
from ctmar.networks import weights as weight_files
from ctmar.networks.inputs import Masks, in_range, planes_for
from ctmar.networks.model import Model, Prediction
from ctmar.planes.guidance import AIR_HU, li_change, nmar_change
from ctmar.result import FULL_ATTENTION_HU, cast_like
from ctmar.threads import side_by_side
from ctmar.volume.field import Box, feather, find_box, find_padding

CLASSICAL = {"li": li_change, "nmar": nmar_change}
GPU_BATCH_PIXELS = 16 * 512 * 512
# Of the correction. The networks learnt their uncertainty on their own training cases; with this much more, it
# matches the mean error on held-out patients.
_UNFORESEEN_SHARE = 0.05

Batch = list[tuple[int, Box]]


class Correction(NamedTuple):
    corrected: np.ndarray
    attention: np.ndarray
    uncertainty: np.ndarray | None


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
            self.model = weight_files.load(path).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            if self.model.spec.scaling in ("outline", "halved"):
                raise MarError(f"{path.name} holds a helper network, which corrects no scan. Give other weights.")
            self.method = self.model.method  # The weights decide which network runs.
            self.network = network_title(self.model.spec.architecture, self.model.uses_graphs)
            self.weights_name = f"{path.name} (sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]})"
            try:
                self.model.to(self.device)
            except RuntimeError as error:
                self._retreat(error)
        elif weights is not None:
            raise MarError(f"The method {method!r} takes no weights. Choose graphmar or marmamba, or leave them out.")

    @property
    def attention_name(self) -> str:
        return "predicted artifact" if self.model and self.model.predicts_artifact else "size of the correction"

    @property
    def predicts_uncertainty(self) -> bool:
        return self.model is not None and self.model.scaling.fills_trace

    def correct(
        self,
        hu: np.ndarray,
        metal: np.ndarray,
        progress: Callable[[int, int], None] | None = None,
        outlined: bool = False,
    ) -> Correction:
        """Correct (slices, rows, columns). `outlined` says that the metal is the outline, not a user's mask."""
        uncertainty = np.zeros(hu.shape, np.float32) if self.predicts_uncertainty else None
        target = Correction(hu.copy(), np.zeros(hu.shape, np.float32), uncertainty)
        indices = np.flatnonzero(metal.any(axis=(1, 2))).tolist()
        slices = [*side_by_side(lambda index: (index, find_box(hu[index], metal[index])), indices)]

        def work(batch: Batch) -> int:
            self._correct_batch(batch, hu, metal, outlined, target)
            return len(batch)

        done = 0
        if progress:
            progress(0, len(slices))
        with closing(self._on_gpu(slices, work) if self.device.type == "cuda" else _on_cpu(slices, work)) as counts:
            for count in counts:
                done += count
                if progress:
                    progress(done, len(slices))
        return target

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
                except RuntimeError as error:
                    self._retreat(error, count, height * width)
            yield from _on_cpu(waiting, work)

    def _retreat(self, error: RuntimeError, count: int = 1, pixels: int = 0) -> None:
        """After running out of GPU memory: halve the batch or, at one slice, move to the CPU."""
        if not is_out_of_memory(error):
            raise error
        self.batch_pixels = count // 2 * pixels
        if count == 1:
            self.device, self.precision = torch.device("cpu"), torch.float32
            if self.model:
                self.model.cpu()
            self.notes.append("The GPU ran out of memory, so the work was finished on the CPU.")

    @torch.inference_mode()
    def _correct_batch(
        self, batch: Batch, hu: np.ndarray, metal: np.ndarray, outlined: bool, target: Correction
    ) -> None:
        planes = np.empty((len(batch), 4, *hu[batch[0][0]][batch[0][1]].shape), np.float32)
        # Weights that return nothing inside their mask were trained on masks that hold the bloom, as a user's may.
        fills = self.model is None or self.model.scaling.fills_trace

        def gather(place: int) -> np.ndarray:
            (index, box), (before, fade, implant, trace) = batch[place], planes[place]
            before[:], implant[:] = hu[index][box], metal[index][box]
            fade[:] = feather(box, hu.shape[1:]) * ~find_padding(hu[index])[box]
            trace[:] = mask = trace_of(before, metal[index][box]) if fills or outlined else metal[index][box]
            return mask

        # A GPU is done with a slice sooner than one core can prepare it.
        traces = np.stack([*side_by_side(gather, range(len(batch)))])
        original, weight, implant, trace = torch.from_numpy(planes).to(self.device).split(1, 1)
        slices, masks = in_range(original, weight == 0), Masks(trace > 0, implant > 0, traces)

        for precision in dict.fromkeys([self.precision, torch.float32]):  # Half precision can overflow.
            after, size, doubt = self._predict(slices, masks, precision)
            change = (torch.maximum(after, original.clamp_max(AIR_HU)) - original) * weight
            change = (
                (change - edge_share(implant) * change.clamp_max(0)) * (1 - implant) if fills else change * (1 - trace)
            )
            removed = artifact_size(change, trace)
            size = removed / FULL_ATTENTION_HU if size is None else size * weight
            size = torch.maximum(size.clamp(0, 1), trace) * (weight > 0)
            maps = [change, size]
            if doubt is not None:
                doubt = artifact_size(doubt, implant)  # Smoothed, it ranks the wrong places better.
                maps.append((doubt * weight + _UNFORESEEN_SHARE * removed * (weight > 0)) * (1 - implant))
            outputs = torch.cat(maps, 1).cpu().numpy()
            if np.isfinite(outputs).all():
                break
        else:
            raise MarError("The network's output is not finite. Check the weights, or try the CPU.")

        def scatter(place: int) -> None:
            (index, box), (difference, *values) = batch[place], outputs[place]
            corrected = cast_like(hu[index][box] + difference, hu.dtype)
            np.copyto(target.corrected[index][box], corrected, where=difference != 0)
            target.attention[index][box] = values[0]
            if target.uncertainty is not None:
                target.uncertainty[index][box] = values[1]

        list(side_by_side(scatter, range(len(batch))))

    def _predict(self, hu: Tensor, masks: Masks, precision: torch.dtype) -> Prediction:
        """The corrected slices, and their attention and uncertainty where the method has them."""
        if self.model is None:
            return Prediction(hu + CLASSICAL[self.method](hu, masks.trace), None)
        after, attention, second = self.model(planes_for(self.model, hu, masks, precision), precision)
        return Prediction(
            after, attention if self.model.predicts_artifact else None, second if self.predicts_uncertainty else None
        )


def _on_cpu(slices: Batch, work: Callable[[Batch], int]) -> Generator[int, None, None]:
    return side_by_side(work, [[one] for one in slices])

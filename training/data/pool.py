"""Cases held on the training device, and random crops of them."""

from __future__ import annotations

import zlib
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctmar.errors import MarError
from ctmar.networks.model import Model
from ctmar.planes import OFFSET_PLANES
from training.data.cases import read_case
from training.data.examples import EXAMPLE_PLANES, example_of
from training.data.twins import CROPS_PER_TWIN, twin_of
from training.simulator.chance import Chance


class Draw(NamedTuple):
    """The columns of the table that describes random crops. It is one tensor, so that a CUDA graph can read it."""

    start: Tensor
    """Where the case begins in the ring."""
    shape: Tensor
    point: Tensor
    """A random pixel of the case."""
    pull: Tensor
    """1 to move from there to the nearest metal."""
    jitter: Tensor
    """The crop's centre from that place, in crop widths."""
    flips: Tensor
    swap: Tensor


_WIDTHS = [2 if name in ("shape", "point", "jitter", "flips") else 1 for name in Draw._fields]  # Rows and columns.
DRAW_SIZE = sum(_WIDTHS)


class CasePool:
    """A ring of pixels that holds as many of a folder's cases as fit, and takes in more as training goes on.

    With `twins`, each case is followed in the ring by its twin.
    """

    def __init__(
        self, folder: Path, model: Model, gigabytes: float, device: torch.device, seed: int = 0, twins: bool = False
    ) -> None:
        self.folder, self.model, self.seed, self.twins = folder, model, seed, twins
        room = int(gigabytes * 1e9) // (2 * EXAMPLE_PLANES)
        self.pixels = torch.empty(room, EXAMPLE_PLANES, dtype=torch.half, device=device)
        self.held: deque[tuple[int, int, int, str]] = deque()
        """Start, height, width and name, oldest first."""
        self.end = 0
        self.waiting: deque[str] = deque()
        self.seen: set[str] = set()
        self.useless: set[str] = set()
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def fill(self, most: float = float("inf")) -> None:
        """Take in cases until there are `most`, or the folder or the ring is exhausted."""
        while len(self.held) < most and self.refresh(1) and len(self.held) == len(self.seen):
            pass
        if not self.held:
            raise MarError(
                f"{self.folder} holds no cases for this model. Make some with `python -m training simulate`."
            )

    def refresh(self, count: int) -> int:
        """Take in up to `count` cases: new files first, then those that were pushed out. Returns how many."""
        if not self.waiting:
            names = {path.name for path in self.folder.glob("*.npy")} - self.useless
            names = names - self.seen or names - {name for *_, name in self.held}
            self.waiting.extend(np.random.default_rng([self.seed, len(self.seen)]).permutation(sorted(names)).tolist())
        taken = 0
        while self.waiting and taken < count:
            taken += self._take(self.waiting.popleft())
        return taken

    def _example(self, name: str) -> Tensor | None:
        """(1, H, W, EXAMPLE_PLANES), or 2 with the twin."""
        pairs = [read_case(self.folder / name)]
        if self.twins and pairs[0].metal.any():
            pairs.append(twin_of(pairs[0], Chance(self.seed, zlib.crc32(name.encode()))))
        # Guidance waits for the GPU many times. On a stream of its own, it does not wait for the training step too.
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            examples = [one for pair in pairs if (one := example_of(pair, self.model, self.pixels.device)) is not None]
            case = torch.stack(examples) if examples else None
        if self.stream and case is not None:
            training = torch.cuda.current_stream(case.device)
            training.wait_stream(self.stream)
            case.record_stream(training)
        return case

    def _take(self, name: str) -> bool:
        try:
            case = self._example(name)
        except FileNotFoundError:  # A running simulator keeps only its newest cases.
            return False
        if case is None:
            self.useless.add(name)
            return False
        (height, width), pixels = case.shape[1:3], case.flatten(0, 2)
        if len(pixels) > len(self.pixels):
            raise MarError(f"The case {name} is larger than the pool. Raise pool_gigabytes.")
        if self.end + len(pixels) > len(self.pixels):
            while self.held and self.held[0][0] >= self.end:
                self.held.popleft()
            self.end = 0
        start, self.end = self.end, self.end + len(pixels)
        while self.held and start <= self.held[0][0] < self.end:
            self.held.popleft()
        self.pixels[start : self.end].copy_(pixels)
        self.held.append((start, height, width, name))
        self.seen.add(name)
        return True

    def state(self) -> dict[str, object]:
        return {
            "held": list(self.held),
            "waiting": list(self.waiting),
            "seen": sorted(self.seen),
            "useless": sorted(self.useless),
        }

    def restore(self, state: dict[str, list]) -> None:
        """Hold the same cases in the same places, so that a resumed run draws the same crops."""
        for start, _, _, name in state["held"]:
            self.end = start
            self._take(name)
        self.waiting, self.seen = deque(state["waiting"]), set(state["seen"])
        self.useless = set(state.get("useless", ()))
        if not self.held:
            self.fill()

    def draw(self, random: np.random.Generator, count: int, near_metal: float = 0.65) -> Tensor:
        """(count, DRAW_SIZE) numbers that describe random crops; `crops` cuts them out."""
        places = np.array([self.held[index][:3] for index in random.integers(len(self.held), size=count)])
        points = np.floor(random.random((count, 2)) * places[:, 1:])
        # Most of the error, and the bone that users want, lies near the metal.
        pull = np.where(random.random((count, 1)) < near_metal, 1.0, 0.0)
        jitter, turns = random.uniform(-0.35, 0.35, (count, 2)), random.integers(2, size=(count, 3))
        return torch.from_numpy(np.hstack([places, points, pull, jitter, turns]))

    def with_twins(self, draws: Tensor) -> Tensor:
        """The draws, and after them the first few again, in the twins. Without twins, the draws alone."""
        if not self.twins:
            return draws
        again = draws[: len(draws) // CROPS_PER_TWIN].clone()
        draw = Draw(*again.split(_WIDTHS, 1))
        draw.start.add_(draw.shape[:, :1] * draw.shape[:, 1:])
        return torch.cat([draws, again])

    def crops(self, draws: Tensor, size: int) -> Tensor:
        """(B, EXAMPLE_PLANES, size, size), flipped and transposed at random. Past a case's edge the weight is zero."""
        start, shape, point, pull, jitter, flips, swap = Draw(*draws.split(_WIDTHS, 1))
        to_metal = self.pixels[(start + point[:, :1] * shape[:, 1:] + point[:, 1:]).long()[:, 0]][:, OFFSET_PLANES]
        corner = (point - pull * to_metal + (jitter - 0.5) * size).round()
        corner = torch.minimum(corner, shape - size).clamp_min(0)
        steps = torch.arange(size, device=draws.device)
        lines = corner.long()[..., None] + torch.where(flips[..., None] > 0, steps.flip(0), steps)
        held = torch.minimum(lines, shape.long()[..., None] - 1)
        index = start.long()[..., None] + held[:, 0, :, None] * shape.long()[:, 1:, None] + held[:, 1, None]
        inside = (held == lines)[:, 0, :, None] & (held == lines)[:, 1, None]
        swap = swap[..., None] > 0
        index, inside = torch.where(swap, index.mT, index), torch.where(swap, inside.mT, inside)

        cases = self.pixels[index].permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        turned = cases[:, OFFSET_PLANES] * (1 - 2 * flips.float())[..., None, None]
        cases[:, OFFSET_PLANES] = torch.where(swap[..., None], turned.flip(1), turned)
        cases[:, -1] *= inside
        return cases

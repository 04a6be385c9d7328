"""The selective scan in plain torch, for any device and type: all chunks of the sequence advance together."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 16


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`."""
    length = u.shape[2]

    def by_step(values: Tensor) -> Tensor:
        return F.pad(values.to(rates.dtype), (0, 0, 0, -length % CHUNK)).unflatten(2, (-1, CHUNK)).movedim(3, 0)

    steps = by_step(delta)[..., None]
    drives = steps * by_step(u)[..., None]
    b, c = by_step(bc)[..., None, :].chunk(2, -1)
    rates = rates[:, None, None]

    state = rates.new_zeros(())
    for step, drive, b_now in zip(steps, drives, b):
        state = torch.addcmul((step * rates).exp() * state, drive, b_now)
    state = _entering_states(state, (steps.sum(0) * rates).exp())
    outputs = []
    for step, drive, b_now, c_now in zip(steps, drives, b, c):
        state = torch.addcmul((step * rates).exp() * state, drive, b_now)
        outputs.append((state * c_now).sum(-1, dtype=rates.dtype))
    return torch.stack(outputs, 3).flatten(2, 3)[:, :, :length].to(u.dtype)


def _entering_states(added: Tensor, decay: Tensor) -> Tensor:
    """From what each chunk adds to the state and keeps of it, the state before each chunk, by halving the count."""
    chunks = added.shape[2]
    if chunks == 1:
        return torch.zeros_like(added)
    (added_1, added_2), (decay_1, decay_2) = (
        F.pad(values, (0, 0, 0, 0, 0, chunks % 2)).unflatten(2, (-1, 2)).unbind(3) for values in (added, decay)
    )
    even = _entering_states(torch.addcmul(added_2, added_1, decay_2), decay_1 * decay_2)
    return torch.stack((even, torch.addcmul(added_1, even, decay_1)), 3).flatten(2, 3)[:, :, :chunks]

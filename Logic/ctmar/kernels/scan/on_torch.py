"""The selective scan in plain torch, for any device and type.

The sequence is cut into as many chunks as memory allows, and they all advance together. So every operation is large,
and a short sequence takes no loop at all.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

STATES_AT_ONCE = 1 << 25
"""The size of one operation. Without gradients, about five tensors of this size are alive at a time."""


def scan(u: Tensor, delta: Tensor, rates: Tensor, bc: Tensor) -> Tensor:
    """See `selective_scan`."""
    length, states = u.shape[2], rates.shape[2]
    # A power of two, because that mostly divides an image's pixels.
    chunk = 1 << min((u.numel() * states - 1) // STATES_AT_ONCE, length - 1).bit_length()

    def by_step(values: Tensor) -> Tensor:
        padded = F.pad(values, (0, 0, 0, -length % chunk)) if length % chunk else values
        return padded.unflatten(2, (-1, chunk)).movedim(3, 0)

    steps = by_step(delta.to(rates.dtype))[..., None]
    drives = steps * by_step(u)[..., None]
    b, c = by_step(bc)[..., None, :].chunk(2, -1)
    rates = rates[:, None, None]

    def advanced(state: Tensor, step: int) -> Tensor:
        return torch.addcmul(drives[step] * b[step], (steps[step] * rates).exp_(), state)

    def output(state: Tensor, step: int) -> Tensor:
        return (state * c[step]).sum(-1, dtype=rates.dtype).to(u.dtype)

    state = drives[0] * b[0]
    for step in range(1, chunk):
        state = advanced(state, step)
    state = _Recurrence.apply(state, (steps.sum(0) * rates).exp_())
    last, outputs = output(state, -1), []
    if chunk > 1:
        state = _delayed(state)
    for step in range(chunk - 1):
        state = advanced(state, step)
        outputs.append(output(state, step))
    return torch.stack([*outputs, last], 3).flatten(2, 3)[:, :, :length]


class _Recurrence(torch.autograd.Function):
    """h = decay · (the h before) + added, along the third axis. Its gradient is the same recurrence, backwards."""

    @staticmethod
    def forward(context: Any, added: Tensor, decay: Tensor) -> Tensor:
        states = _accumulate(added, decay.clone() if any(context.needs_input_grad) else decay)
        context.mark_dirty(states)
        context.save_for_backward(states, decay)
        return states

    @staticmethod
    def backward(context: Any, d_states: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        states, decay = context.saved_tensors
        d_added = _accumulate(d_states.flip(2), _delayed(decay.flip(2))).flip(2)
        return d_added, d_added * _delayed(states)


def _delayed(values: Tensor) -> Tensor:
    return F.pad(values, (0, 0, 0, 0, 1, -1))


def _accumulate(added: Tensor, decay: Tensor) -> Tensor:
    """The recurrence in place, by halving: pairs are joined and solved, and the places between them filled in."""
    if added.shape[2] > 1:
        added_second, decay_second = added[:, :, 1::2], decay[:, :, 1::2]
        _accumulate(added_second.addcmul_(decay_second, added[:, :, :-1:2]), decay_second.mul_(decay[:, :, :-1:2]))
        added[:, :, 2::2].addcmul_(decay[:, :, 2::2], added[:, :, 1:-1:2])
    return added

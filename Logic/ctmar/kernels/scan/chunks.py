"""The selective scan's inner loops on a CPU. One vector holds a channel's 16 states.

The forward pass keeps the state at the start of each chunk, from which the gradient recomputes that chunk.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import numpy as np

from ctmar.kernels.vectors import LANES, LOG2_E, allocating, exp2, full, load, routine, row_totals, spread, store, zeros

CHUNK = 48
"""Few enough steps for all that the gradient keeps of them to stay in the first cache."""
_FLOOR = 1e-24  # Added at each step: an undriven state would otherwise sink into denormal numbers, which are slow.


class Steps(NamedTuple):
    """A stretch of one sequence, or its gradients. Its length is a multiple of 16."""

    drive: np.ndarray
    """(channel, step): delta times u."""
    delta: np.ndarray
    rates: np.ndarray
    """(channel, state)"""
    bc: np.ndarray
    """(step, 32)"""
    y: np.ndarray


@allocating
def workspace():
    return zeros(CHUNK, LANES), zeros(CHUNK, LANES)


@routine
def advance(steps, length, state, states, work):
    """Fill `steps.y`, move `state` on, and note it in `states` (chunk, channel, state) before each chunk."""
    drive, delta, rates, bc, y = steps
    decays, terms = work
    for start in range(0, length, CHUNK):
        count = min(CHUNK, length - start)
        for e in range(len(state)):
            h, rate = load(state, (e, 0)), load(rates, (e, 0)) * LOG2_E
            store(states, (start // CHUNK, e, 0), h)
            # Short loops keep more steps in flight in the processor than one long one.
            for i in range(count):
                store(decays, (i, 0), exp2(rate * spread(delta, (e, start + i))))
            for i in range(count):
                t = start + i
                h = load(decays, (i, 0)) * h + (spread(drive, (e, t)) * load(bc, (t, 0)) + _FLOOR)
                store(terms, (i, 0), h * load(bc, (t, LANES)))
            for i in range(0, count, LANES):
                store(y, (e, start + i), row_totals(terms, i))
            store(state, (e, 0), h)


@routine
def retreat(steps, gradients, length, d_state, states, work):
    """From `gradients.y`, set those of the drive and delta, add to the other two, and move `d_state` back."""
    drive, delta, rates, bc, _ = steps
    d_drive, d_delta, d_rates, d_bc, d_y = gradients
    decays, carried = work
    for start in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
        count = min(CHUNK, length - start)
        for e in range(len(d_state)):
            h, rate = load(states, (start // CHUNK, e, 0)), load(rates, (e, 0))
            for i in range(count):
                store(decays, (i, 0), exp2(rate * LOG2_E * spread(delta, (e, start + i))))
            for i in range(count):
                t = start + i
                store(carried, (i, 0), h)
                h = load(decays, (i, 0)) * h + (spread(drive, (e, t)) * load(bc, (t, 0)) + _FLOOR)
                store(d_bc, (t, LANES), load(d_bc, (t, LANES)) + h * spread(d_y, (e, t)))
            d_h, d_rate = load(d_state, (e, 0)), full(0.0)
            for i in range(count - 1, -1, -1):
                t = start + i
                d_h += spread(d_y, (e, t)) * load(bc, (t, LANES)) + _FLOOR
                store(d_bc, (t, 0), load(d_bc, (t, 0)) + d_h * spread(drive, (e, t)))
                to_drive, d_h = d_h * load(bc, (t, 0)), d_h * load(decays, (i, 0))
                d_exponent = d_h * load(carried, (i, 0))
                d_rate += d_exponent * spread(delta, (e, t))
                # This step's places are free now, and take the terms that are summed below.
                store(decays, (i, 0), to_drive)
                store(carried, (i, 0), d_exponent * rate)
            for i in range(0, count, LANES):
                store(d_drive, (e, start + i), row_totals(decays, i))
                store(d_delta, (e, start + i), row_totals(carried, i))
            store(d_state, (e, 0), d_h)
            store(d_rates, (e, 0), load(d_rates, (e, 0)) + d_rate)

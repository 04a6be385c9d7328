"""Mixing experts in one pass over memory, shared out by pixels. Channels come in whole vectors."""

# mypy: disable-error-code="no-untyped-def"

from ctmar.kernels.cpu import kernel
from ctmar.kernels.vectors import LANES, full, load, maximum, spread, store, total, where_at_least


@kernel
def mix(first, last, mixed, outputs, shares):
    for pixel in range(first, last):
        for c in range(0, mixed.shape[1], LANES):
            summed = full(0.0)
            for expert in range(shares.shape[1]):
                summed += maximum(0.0, load(outputs, (pixel, expert, c))) * spread(shares, (pixel, expert))
            store(mixed, (pixel, c), summed)


@kernel
def mix_gradient(first, last, d_outputs, d_shares, d_mixed, outputs, shares):
    for pixel in range(first, last):
        for expert in range(shares.shape[1]):
            d_share = full(0.0)
            for c in range(0, d_mixed.shape[1], LANES):
                output, d = load(outputs, (pixel, expert, c)), load(d_mixed, (pixel, c))
                d = d - where_at_least(0.0, output, d)
                store(d_outputs, (pixel, expert, c), d * spread(shares, (pixel, expert)))
                d_share += d * output
            d_shares[pixel, expert] = total(d_share)

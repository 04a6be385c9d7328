"""MARMamba's layers and their gradients on a CPU, fused so that pixels pass through many while they are in cache.

Images are (batch, channels, pixels). Pixels lie along the vector lanes, so one compiled kernel serves every width.
A kernel's first two arguments are its share of the work. `d_x` is the gradient of `x`; those of weights are added to.
"""

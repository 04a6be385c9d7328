"""MARMamba, as its authors released it, with the settings that the paper's ablations need."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from ctmar.errors import MarError
from ctmar.kernels.cpu import is_plain_cpu
from ctmar.kernels.mamba.layers import uses_triton
from ctmar.kernels.scan import best_backend
from ctmar.networks.mamba_block import BRANCHES, FLIPS, POOLS, STATES, Block, FlipMamba, Mamba, PoolingFeedForward
from ctmar.networks.trunk import Trunk


class MARMamba(Trunk):
    """The trunk with MS-Mamba blocks.

    `flips` is "released" for the authors' code, or "paper" for the horizontal and vertical flips that the paper
    describes. `branches` and `pools` name the parts to keep. `step_init` is "released", whose scans start with a
    memory of a few pixels, or "mamba" for the long memory that the Mamba library starts with.

    On a CPU it runs and trains on fused kernels, unless a pool is left out or `fused` is set to False.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 1,
        residual: bool = True,
        flips: str = "released",
        branches: Sequence[str] = tuple(BRANCHES),
        pools: Sequence[str] = POOLS,
        step_init: str = "released",
    ) -> None:
        _require("flips", [flips], FLIPS)
        _require("branches", branches or [""], BRANCHES)
        _require("pools", pools, POOLS)
        _require("step_init", [step_init], ("released", "mamba"))

        def block(width: int, level: int) -> Block:
            return Block(width, FlipMamba(width, flips, branches), PoolingFeedForward(width, pools))

        super().__init__(block, in_channels, out_channels, residual)
        self.fused = len(pools) == len(POOLS)
        if step_init == "mamba":
            for layer in self.modules():
                if isinstance(layer, Mamba):
                    layer.spread_steps()

    def layers(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            # The kernels check themselves on first use, which must not happen while a block is being traced.
            uses_triton(x.device, self.head.weight.dtype)
            best_backend(x.device, self.head.weight.dtype, 8, STATES)
        elif self.fused and is_plain_cpu(x) and is_plain_cpu(self.head.weight):
            from ctmar.networks.mamba_fused import run_fused

            return run_fused(self, x)
        return super().layers(x)


def _require(setting: str, values: Sequence[str], choices: Collection[str]) -> None:
    if len(set(values).intersection(choices)) < len(values):
        raise MarError(f"MARMamba's {setting} cannot be {list(values)}. Choose from {', '.join(choices)}, each once.")

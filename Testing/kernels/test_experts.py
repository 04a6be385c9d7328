import pytest
import torch

from ctmar.kernels.experts import mix
from ctmar.kernels.scan.trust import disagreement


@pytest.mark.parametrize("shape", [(7, 3, 32), (1, 1, 16), (5, 2, 6)])
def test_result_and_gradients_match_the_definition(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).round(decimals=1), torch.rand(shape[:2])]
    assert disagreement(mix, lambda outputs, shares: torch.einsum("pec,pe->pc", outputs.relu(), shares), inputs) < 1e-5

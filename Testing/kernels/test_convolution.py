import pytest
import torch
import torch.nn.functional as F

from ctmar.kernels.convolution import convolve
from ctmar.kernels.scan.trust import disagreement


def direct(x, weight, bias=None, add=None, relu=False):
    y = F.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), padding=1)
    y = y if add is None else y + add
    return y.relu() if relu else y


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs", "arguments"),
    [
        ((3, 32, 9, 14), 48, 4),
        ((1, 16, 1, 1), 16, 2),
        ((2, 16, 4, 7), 20, 3),
        ((1, 16, 5, 3), 5, 4),
        ((1, 3, 6, 6), 16, 4),
    ],
)
def test_result_and_gradients_match_the_direct_sum(shape, outputs, arguments, relu):
    torch.manual_seed(0)
    shapes = shape, (outputs, shape[1], 3, 3), (outputs,), (shape[0], outputs, *shape[2:])
    inputs = [torch.randn(shape) for shape in shapes[:arguments]]
    assert disagreement(lambda *x: convolve(*x, relu=relu), lambda *x: direct(*x, relu=relu), inputs) < 3e-5


def test_what_is_not_a_number_is_not_hidden_by_the_relu():
    x = torch.ones(1, 16, 8, 8)
    x[0, 3, 2, 2] = torch.nan
    assert convolve(x, torch.ones(16, 16, 3, 3), relu=True)[0, :, 1:4, 1:4].isnan().all()


def test_autocast_is_obeyed():
    with torch.autocast("cpu", torch.bfloat16):
        assert convolve(torch.ones(1, 16, 4, 4), torch.ones(16, 16, 3, 3)).dtype == torch.bfloat16

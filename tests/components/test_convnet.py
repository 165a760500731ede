import pytest
import torch
from torch.nn import functional

import cafm
from tests.helpers import labels


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 14, 9)])
def test_its_matrix_products_are_strided_convolutions(shape):
    torch.manual_seed(0)
    network, x = cafm.make("ConvNet", shape=shape, classes=2, width=4), torch.randn(2, *shape)
    for parameter in network.modulation.parameters():
        torch.nn.init.zeros_(parameter)
    seen = []
    network.gather.register_forward_hook(lambda _layer, inputs, _output: seen.append(inputs[0]))
    network(x, torch.rand(2), labels([0, 2]))

    fine = network.fine.weight.view(4, shape[0], 4, 4)
    coarse = network.coarse.weight.view(8, 2, 2, 4).permute(0, 3, 1, 2)
    h = functional.pad(x, (0, -shape[2] % 4, 0, -shape[1] % 4))
    h = functional.silu(functional.conv2d(h, fine, network.fine.bias, stride=2, padding=1))
    h = functional.silu(functional.conv2d(h, coarse, network.coarse.bias, stride=2))
    torch.testing.assert_close(seen[0], h.permute(0, 2, 3, 1).flatten(1))

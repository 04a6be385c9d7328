import copy
import functools

import numpy as np
import pytest
import torch

from training.fitting.soap import Soap

RATE, DECAY = 0.01, 0.1


def descend(optimiser, gradients):
    for gradient in gradients:
        for layer, values in zip(optimiser.param_groups[0]["params"], gradient):
            layer.grad = torch.from_numpy(values)
        optimiser.step()
        optimiser.realign()
    return np.stack([layer.detach().numpy() for layer in optimiser.param_groups[0]["params"]])


def soap_for(weights):
    return Soap([[torch.nn.Parameter(torch.tensor(layer)) for layer in weights]], torch.tensor(RATE), DECAY)


def with_one_big_matrix(weights, gradients):
    """The same on a layer's flattened weights, with the Kronecker product of the axes written out."""
    weights, momentum, power = weights.flatten(), np.zeros(weights.size), np.zeros(weights.size)
    axes, scatters = np.eye(weights.size), [0, 0, 0]
    for step, gradient in enumerate(gradients, 1):
        cube = gradient.reshape(*gradient.shape[:2], -1)
        sums = [np.einsum(pattern, cube, cube) for pattern in ("aij,bij->ab", "iaj,ibj->ab", "ija,ijb->ab")]
        scatters = [0.99 * old + 0.01 * new for old, new in zip(scatters, sums)]
        momentum = 0.95 * momentum + 0.05 * gradient.ravel()
        power = 0.99 * power + 0.01 * (gradient.ravel() @ axes) ** 2
        weights -= RATE * (axes @ (momentum @ axes / np.sqrt(power / (1 - 0.99**step))) + DECAY * weights)
        if step in (1, 2, 4, 8, 16, 32, 64, 96):
            new = functools.reduce(np.kron, [np.linalg.eigh(scatter)[1] for scatter in scatters])
            power, axes = power @ (axes.T @ new) ** 2, new
    return weights


@pytest.mark.parametrize("shape", [(5, 3, 2, 2), (4, 4)])
def test_soap_matches_its_definition(shape):
    random = np.random.default_rng(0)
    weights, gradients = random.normal(size=(2, *shape)), random.normal(size=(100, 2, *shape))
    for layer, found in enumerate(descend(soap_for(weights), gradients)):
        np.testing.assert_allclose(found.ravel(), with_one_big_matrix(weights[layer], gradients[:, layer]), atol=1e-6)


def test_soap_goes_on_from_its_saved_state():
    random = np.random.default_rng(1)
    weights, gradients = random.normal(size=(2, 4, 6, 3, 3)), random.normal(size=(40, 2, 4, 6, 3, 3))
    first = soap_for(weights)
    second = soap_for(descend(first, gradients[:21]))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    np.testing.assert_array_equal(descend(second, gradients[21:]), descend(soap_for(weights), gradients))


def test_a_layer_without_gradient_only_decays():
    found = descend(soap_for(np.ones((1, 4, 4), np.float32)), np.zeros((3, 1, 4, 4), np.float32))
    np.testing.assert_allclose(found, (1 - RATE * DECAY) ** 3, rtol=1e-6)

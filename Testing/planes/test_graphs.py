import itertools
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import ndimage

from ctmar.kernels import raster
from ctmar.kernels.cpu import plain_torch
from ctmar.planes.density import MOST_NODES, boundary_nodes, density_map
from ctmar.planes.graphs import Geometry, artifact_graph

CPU = torch.device("cpu")


def random_mask(seed, shape=(24, 32), share=0.01):
    mask = np.random.default_rng(seed).random(shape) < share
    mask[seed % shape[0], 3] = True
    return mask


def geometry_of(mask):
    return Geometry(raster.nearest_offsets(torch.from_numpy(mask)[None]), density_map(mask, CPU)[None, None])


def dense(graph):
    count = len(graph.neighbours)
    return torch.zeros(count, count).scatter_add_(1, graph.neighbours.long(), graph.weights).numpy()


def paper_adjacency(radius, angle, density):
    """Algorithm 1 with an all-pairs table, and the documented rule for ties."""
    count = len(radius)
    adjacency = np.zeros((count, count))
    for values, other, wanted, period in ((angle, radius, 12, 2 * math.pi), (radius, angle, 4, None)):
        rank = np.argsort(np.lexsort((np.arange(count), other, values)))
        for node in range(count):
            gap, lag = np.abs(values - values[node]), rank - rank[node]
            if period:
                gap, lag = np.minimum(gap, period - gap), (lag + count // 2) % count - count // 2
            chosen = [j for j in np.lexsort((lag, np.abs(lag), gap)) if j != node][:wanted]
            adjacency[node, chosen] += np.exp(-(gap[chosen] ** 2) / 8)
    adjacency *= np.sqrt(np.outer(density, density))
    adjacency += adjacency.T
    degree = adjacency.sum(1)
    scale = np.divide(1, np.sqrt(degree), out=np.zeros(count), where=degree > 0)
    return scale[:, None] * adjacency * scale


@pytest.fixture(params=["cpu", "torch"])
def each_back_end(request):
    with plain_torch() if request.param == "torch" else nullcontext():
        yield


@pytest.mark.parametrize("seed", range(3))
def test_artifact_graph_matches_the_papers_algorithm(seed, each_back_end):
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(-60, 60, (1, 2, 10, 12), generator=generator).float()
    offsets[..., :2, :3] = 0
    density = (torch.rand(1, 1, 10, 12, generator=generator) - 0.2 * seed).clamp_min(0)
    graph = artifact_graph(Geometry(offsets, density), 1)
    down, right = offsets[0].flatten(1).double().numpy()
    np.testing.assert_allclose(graph.radius.flatten(), np.hypot(down, right), atol=1e-4)
    np.testing.assert_allclose(graph.angle.flatten(), np.arctan2(down, right), atol=1e-4)
    expected = paper_adjacency(*(part.flatten().double().numpy() for part in (graph.radius, graph.angle, density)))
    np.testing.assert_allclose(dense(graph), expected, atol=1e-5)


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_propagation_and_its_gradient_are_the_matrix_product(stride):
    graph = artifact_graph(geometry_of(random_mask(stride)), stride)
    matrix = torch.from_numpy(dense(graph))
    torch.testing.assert_close(matrix, matrix.T)
    features, probe = torch.rand(2, len(matrix), 3, generator=torch.Generator().manual_seed(0))
    result = graph.propagate(features.requires_grad_())
    torch.testing.assert_close(result, matrix @ features)
    torch.testing.assert_close(torch.autograd.grad(result, features, probe)[0], matrix.T @ probe)


@pytest.mark.parametrize("stride", [1, 8, 24])
def test_back_ends_agree_on_many_ties_and_on_fewer_nodes_than_links(stride):
    geometry = geometry_of(random_mask(1, (24, 48)))
    found = dense(artifact_graph(geometry, stride, 5, 3))
    with plain_torch():
        np.testing.assert_allclose(found, dense(artifact_graph(geometry, stride, 5, 3)), atol=1e-5)


def test_samples_of_a_batch_are_not_linked(each_back_end):
    parts = [geometry_of(random_mask(seed)) for seed in (0, 1)]
    together = dense(artifact_graph(Geometry(*map(torch.cat, zip(*parts))), 4))
    np.testing.assert_array_equal(together[48:, 48:], dense(artifact_graph(parts[1], 4)))
    assert not together[:48, 48:].any()


def test_one_pixel_of_metal_survives_at_the_coarsest_scale():
    mask = np.zeros((32, 32), bool)
    mask[9, 17] = True
    assert (artifact_graph(geometry_of(mask), 8).radius[0] == 0).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("seed", range(6))
def test_nearest_metal_is_exact_and_the_same_on_each_back_end(seed):
    masks = np.stack([random_mask(seed, share=0.02 * seed), random_mask(seed + 9, share=0.002)])
    offsets = raster.nearest_offsets(torch.from_numpy(masks))
    for mask, (down, right) in zip(masks, offsets.long().numpy()):
        np.testing.assert_allclose(np.hypot(down, right), ndimage.distance_transform_edt(~mask))
        rows, columns = np.indices(mask.shape)
        assert mask[rows - down, columns - right].all()
    with plain_torch():
        assert torch.equal(offsets, raster.nearest_offsets(torch.from_numpy(masks)))


def test_density_counts_the_lines_between_boundaries(each_back_end):
    mask = np.zeros((20, 40), bool)
    mask[8:11, 2:5] = mask[7:10, 35:38] = True
    edge = mask & ~ndimage.binary_erosion(mask)
    points = np.argwhere(edge)
    counts = np.zeros(mask.shape)
    for start, end in itertools.product(points[points[:, 1] < 20], points[points[:, 1] > 20]):
        np.add.at(counts, tuple((np.linspace(start, end, end[1] - start[1] + 1) + 0.500001).astype(int).T), 1)
    np.testing.assert_allclose(density_map(mask, CPU), counts / counts.max(), atol=1e-6)


def test_segments_are_counted_alike_on_each_back_end():
    generator = torch.Generator().manual_seed(0)
    ends = torch.randint(0, 17, (60, 4), generator=generator, dtype=torch.int32)
    weights = torch.rand(60, generator=generator)
    ends[0, 2:] = ends[0, :2]
    arguments = ends.numpy(), weights.numpy(), 17, 23, CPU
    expected = raster.count_segments(*arguments)
    with plain_torch():
        torch.testing.assert_close(raster.count_segments(*arguments), expected)


def test_a_batchs_density_is_that_of_each_slice(each_back_end):
    masks = np.stack([random_mask(0), random_mask(1, share=0), random_mask(2)])
    torch.testing.assert_close(density_map(masks, CPU), torch.stack([density_map(mask, CPU) for mask in masks]))


def test_long_boundaries_are_thinned_and_keep_their_weight():
    mask = np.zeros((300, 300), bool)
    mask[10:130, 10:130] = mask[200:203, 200:203] = True
    _, owners, weights = boundary_nodes(mask)
    assert len(owners) <= MOST_NODES + 2
    np.testing.assert_allclose(np.bincount(owners, weights)[1:], [476, 8], rtol=1e-5)


def test_a_single_implant_leaves_the_weights_alone():
    assert (density_map(np.pad(np.ones((3, 3), bool), 5), CPU) == 1).all()

import io
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from evseg.curation import coverage
from evseg.curation.coverage import MAX_DUPLICATE_DIFFERENCE, iterate_selection
from evseg.curation.embedding import compute_thumbnails


def generate_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def generate_clusters(sizes):
    """Return embeddings in separate clusters, and each one's cluster index."""
    clusters = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.eye(len(sizes))[clusters] + 0.02 * generate_normal(len(clusters), len(sizes)), clusters


def select_indices(embeddings, count=None, weights=None, labeled=(), thumbnails=None):
    is_labeled = torch.zeros(len(embeddings), dtype=torch.bool)
    is_labeled[list(labeled)] = True
    weights = torch.ones(len(embeddings)) if weights is None else weights
    thumbnails = generate_normal(len(embeddings), 64, seed=1) if thumbnails is None else thumbnails
    return [index for index, _ in islice(iterate_selection(embeddings, thumbnails, weights, is_labeled), count)]


def test_lazy_selection_equals_exhaustive_greedy_selection():
    embeddings = generate_normal(150, 6)
    weights = generate_normal(150, seed=2).abs() + 0.05
    similarity = (-torch.cdist(embeddings, embeddings).square() / embeddings.var(0, correction=0).sum()).exp()
    covered = torch.zeros(150)
    expected = []
    for _ in range(20):
        expected.append(int(((similarity - covered).relu() @ weights).argmax()))
        covered = covered.maximum(similarity[expected[-1]])
    assert select_indices(embeddings, 20, weights) == expected


@pytest.mark.parametrize("reference_count", [2048, 40])
def test_each_cluster_is_selected_once_in_order_of_size(reference_count, monkeypatch):
    monkeypatch.setattr(coverage, "_MAX_REFERENCE_COUNT", reference_count)
    embeddings, clusters = generate_clusters([60, 200, 1])
    assert clusters[select_indices(embeddings, 3)].tolist() == [1, 0, 2]


def test_cluster_with_more_weight_is_first():
    embeddings, clusters = generate_clusters([30, 10])
    assert clusters[select_indices(embeddings, 1, torch.tensor([0.1, 1.0])[clusters])].tolist() == [1]


def test_cluster_of_a_labeled_image_is_last():
    embeddings, clusters = generate_clusters([30, 10, 5])
    assert clusters[select_indices(embeddings, 2, labeled=[0])].tolist() == [1, 2]


def test_labeled_images_and_near_duplicates_are_never_selected():
    sources = torch.tensor([0, 0, 1, 1, 1, 2])
    thumbnails = generate_normal(3, 64)[sources] + 0.01 * generate_normal(6, 64, seed=1)
    indices = select_indices(generate_normal(6, 4), labeled=[0], thumbnails=thumbnails)
    assert sorted(sources[indices].tolist()) == [1, 2]
    assert select_indices(generate_normal(2, 4), labeled=[0, 1]) == []


def test_equal_embeddings_of_distinct_images_are_all_selected():
    assert sorted(select_indices(torch.ones(4, 3))) == [0, 1, 2, 3]


def test_thumbnail_ignores_size_brightness_and_compression_but_not_a_small_object(gland_image):
    def compute_difference(pixels):
        images = [torch.tensor(np.asarray(item)).permute(2, 0, 1)[None] for item in (gland_image, pixels)]
        return float((compute_thumbnails(images[0]) - compute_thumbnails(images[1])).abs().max())

    buffer = io.BytesIO()
    Image.fromarray(gland_image).resize((100, 78)).save(buffer, "jpeg", quality=70)
    assert compute_difference(np.asarray(Image.open(buffer)) * 0.8) < MAX_DUPLICATE_DIFFERENCE
    marked = gland_image.copy()
    marked[50:55, 60:65] = 0
    assert compute_difference(marked) > MAX_DUPLICATE_DIFFERENCE

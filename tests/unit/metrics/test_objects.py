import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage.draw import disk

from evseg.dirichlet import Opinion
from evseg.metrics import MetricInput, ObjectScores
from evseg.metrics.objects import compute_object_metrics, compute_object_sums
from evseg.networks import SoftmaxHead
from evseg.transforms.instances import SeparateInstances, compute_core_target, label_components
from evseg.utils.errors import UserError


def generate_instances(generator):
    ids = np.zeros((40, 50), int)
    for index in range(1, generator.integers(2, 7)):
        ids[disk(generator.uniform(0, (40, 50)), generator.uniform(2, 10), shape=ids.shape)] = 3 * index
    return ids


def compute_hausdorff(first_mask, second_mask):
    distances = cdist(np.argwhere(first_mask), np.argwhere(second_mask))
    return max(distances.min(0).max(), distances.min(1).max())


def match_by_brute_force(sources, targets):
    scores = []
    detected_indices = []
    for source in sources:
        index = int(np.argmax([(source & target).sum() for target in targets]))
        intersection = (source & targets[index]).sum()
        candidates = [targets[index]] if intersection else targets
        distance = min(compute_hausdorff(source, target) for target in candidates)
        scores.append((2 * intersection / (source.sum() + targets[index].sum()), distance))
        if intersection >= targets[index].sum() / 2:
            detected_indices.append(index)
    return np.average(scores, 0, [source.sum() for source in sources]), detected_indices


@pytest.mark.parametrize("seed", range(25))
def test_object_metrics_match_brute_force(seed):
    generator = np.random.default_rng(seed)
    predicted_ids = generate_instances(generator)
    true_ids = generate_instances(generator)
    predicted, true = ([ids == value for value in np.unique(ids) if value] for ids in (predicted_ids, true_ids))
    forward_scores, detected = match_by_brute_force(predicted, true)
    backward_scores, _ = match_by_brute_force(true, predicted)
    f1 = 2 * len(detected) / (len(detected) + len(predicted) + len(true) - len(set(detected)))
    values = compute_object_metrics(compute_object_sums(predicted_ids, true_ids))
    assert list(values.values()) == pytest.approx([f1, *(forward_scores + backward_scores) / 2])


def test_touching_instances_are_separated_by_the_core_channel():
    true_ids = np.zeros((40, 60), int)
    true_ids[5:35, 5:30] = 1
    true_ids[5:35, 30:55] = 2
    channels = np.stack([true_ids == 0, true_ids > 0, compute_core_target(true_ids, 3) == 1])
    logits = 18 * torch.from_numpy(channels)[None].float() - 9
    opinion = SoftmaxHead(classes=2)(logits)
    instances = torch.from_numpy(true_ids)[None, None]
    metric = ObjectScores(separate=SeparateInstances())
    metric.update(MetricInput(opinion, instances > 0, logits=logits, instances=instances))
    assert metric.compute()["object_f1"] == 1
    assert metric.compute()["object_dice"] > 0.98
    with pytest.raises(UserError, match="batch key 'instances'"):
        metric.update(MetricInput(opinion, instances > 0, logits=logits))


def score_objects(prediction, label, **options):
    """Score a network that predicts the classes ``prediction``, whose objects are all core."""
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(prediction), 3).movedim(-1, 0)[None]
    logits = 10.0 * torch.cat([one_hot, torch.ones_like(one_hot[:, :1])], 1)
    instances = torch.from_numpy(label_components(label))[None, None]
    metric = ObjectScores(separate=SeparateInstances(min_core_area=1), class_keys=[0, 3, 7])
    label = torch.from_numpy(label)[None, None]
    metric.update(MetricInput(Opinion(logits[:, :3]), label, logits=logits, instances=instances, **options))
    return metric.compute()


def test_object_of_the_wrong_class_is_no_match():
    label = np.zeros((10, 30), np.int64)
    label[2:8, 2:8] = label[2:8, 12:18] = 1
    label[2:8, 22:28] = 2
    prediction = label.copy()
    prediction[2:8, 12:18] = 2
    values = score_objects(prediction, label)
    assert [values[key] for key in ("object_f1", "object_f1_3", "object_f1_7")] == pytest.approx([2 / 3] * 3)
    assert values["count_error"] == 0


def test_object_in_ignored_pixels_is_no_false_positive():
    prediction = np.zeros((10, 20), np.int64)
    prediction[2:8, 2:8] = prediction[2:8, 12:18] = 1
    label = prediction.copy()
    label[:, 10:] = -1
    assert score_objects(prediction, label)["object_f1"] == 1


def test_hausdorff_distance_of_volumes_is_in_millimetres():
    label = np.zeros((8, 8, 8), np.int64)
    label[2:6, 2:6, 2:6] = 1
    assert score_objects(np.roll(label, 1, 2), label, spacing=(1, 1, 2.5))["object_hausdorff"] == 2.5


@pytest.mark.parametrize(("shape", "spacing"), [((150, 170), None), ((30, 41, 22), (0.7, 1.0, 3.0))])
@pytest.mark.parametrize("seed", range(3))
def test_hausdorff_distance_of_large_objects_matches_the_distance_transform(shape, spacing, seed):
    noise = np.random.default_rng(seed).normal(size=(2, *shape))
    first, second = (ndimage.gaussian_filter(values, 6) > 0 for values in noise)
    expected = max(
        ndimage.distance_transform_edt(~target, spacing)[source].max()
        for source, target in ((first, second), (second, first))
    )
    sums = compute_object_sums(first.astype(int), 10**9 * second.astype(int), spacing)
    assert compute_object_metrics(sums)["object_hausdorff"] == pytest.approx(expected, rel=1e-12)

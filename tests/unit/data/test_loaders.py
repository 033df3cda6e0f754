import numpy as np
import pytest
import torch
from helpers import generate_blobs, write_image, write_volume

from evseg.data import CachedCaseDataset, FullImageLoader, InferenceLoader, RandomPatchLoader, ShuffledImageLoader
from evseg.data.cases import Case
from evseg.data.image_sets import ImageSet
from evseg.data.split import Split
from evseg.plan import Plan
from evseg.transforms import Preprocessd
from evseg.utils import distributed
from evseg.utils.labels import IGNORE_INDEX

IMAGE_PLAN = Plan(channels=1, class_names=["a", "b"], mean=[0], std=[1 / 255], patch=[8, 8])
"""Its normalization is the identity."""
VOLUME_PLAN = Plan(
    spatial_dims=3,
    channels=1,
    class_names=["background", "bright", "dark"],
    class_values=[0, 1, 2],
    masks={"kind": "classes", "values": [0, 1, 2]},
    intensity="mri",
    mean=[0],
    std=[1],
    patch=[12, 16, 14],
    batch_size=4,
    foreground=0.5,
)


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("volumes")
    rng = np.random.default_rng(0)
    cases = []
    for name in "abc":
        image, label = generate_blobs(rng, (18, 20, 16))
        image_path = write_volume(directory / f"{name}.nii", image, np.eye(4))
        cases.append(Case(name, (image_path,), write_volume(directory / f"{name}_label.nii", label, np.eye(4))))
    preprocessing = Preprocessd("image", VOLUME_PLAN)
    return CachedCaseDataset(split=Split(train=cases), preprocessing=preprocessing, plan=VOLUME_PLAN).get_subset(cases)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_are_sampled_without_interpolation_and_with_their_labels(axis, tmp_path):
    label = np.moveaxis(np.broadcast_to(np.arange(3, dtype=np.uint8)[:, None, None], (3, 20, 20)), 0, axis)
    case = Case("a", (write_volume(tmp_path / "a.nii", 10 * label, np.eye(4)),), tmp_path / "label.nii")
    write_volume(case.label, label, np.eye(4))
    patch = np.insert([8, 8], axis, 1).tolist()
    settings = {"patch": patch, "slice_axis": axis, "intensity": "none", "spacing": [0.5] * 3, "batch_size": 32}
    plan = VOLUME_PLAN.model_copy(update=settings)
    data = CachedCaseDataset(split=Split(train=[case]), preprocessing=Preprocessd("image", plan), plan=plan)
    (batch,) = RandomPatchLoader(dataset=data.get_subset([case]), plan=plan, steps_per_epoch=1)
    assert batch["image"].shape == (32, 1, *patch)
    assert batch["label"].unique().tolist() == [0, 1, 2]
    torch.testing.assert_close(batch["image"], 10.0 * batch["label"], atol=1e-3, rtol=0)


@pytest.fixture
def image_set():
    """Image k has label k and intensity k."""
    labels = np.arange(10)
    images = np.tile(labels.astype(np.uint8)[:, None, None, None], (1, 1, 8, 8))
    return ImageSet(images, labels, labels.astype(str), np.full(10, "train"), labels.astype(str).tolist())


def collect_labels(loader):
    return torch.cat([batch["label"] for batch in loader]).flatten().tolist()


def test_patches_align_image_and_label(volumes):
    (batch,) = RandomPatchLoader(dataset=volumes, plan=VOLUME_PLAN, steps_per_epoch=1)
    image = batch["image"]
    label = batch["label"]
    assert image.shape == label.shape == (4, 1, 12, 16, 14)
    background_intensity = image[label == 0].mean()
    assert (image[label == 1] > background_intensity).float().mean() > 0.99
    assert (image[label == 2] < background_intensity).float().mean() > 0.99


def test_patches_depend_only_on_seed_epoch_and_rank(volumes, monkeypatch):
    def sample_images(seed=0, epoch=1):
        loader = RandomPatchLoader(dataset=volumes, plan=VOLUME_PLAN, steps_per_epoch=1, seed=seed)
        loader.set_epoch(epoch)
        return next(iter(loader))["image"]

    expected = sample_images()
    assert torch.equal(sample_images(), expected)
    assert not torch.equal(sample_images(seed=1), expected)
    assert not torch.equal(sample_images(epoch=2), expected)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    assert not torch.equal(sample_images(), expected)


def test_foreground_fraction_oversamples_foreground(volumes):
    def count_foreground_voxels(foreground):
        plan = VOLUME_PLAN.model_copy(update={"foreground": foreground, "patch": [4, 4, 4], "batch_size": 64})
        return np.count_nonzero(collect_labels(RandomPatchLoader(dataset=volumes, plan=plan, steps_per_epoch=1)))

    assert count_foreground_voxels(1.0) > 2 * count_foreground_voxels(0.0)


def test_ranks_share_one_pass_over_shuffled_images(image_set, monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    labels = []
    for rank in range(2):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        labels += collect_labels(ShuffledImageLoader(dataset=image_set, plan=IMAGE_PLAN, batch_size=4))
    assert len(labels) == 12  # the last batch is padded
    assert set(labels) == set(range(10))


@pytest.mark.parametrize("steps_per_epoch", [1, 2, 7])
def test_epochs_of_fixed_length_continue_each_pass(image_set, steps_per_epoch):
    labels = []
    for epoch in range(1, 6):  # a new loader for each epoch, as after resuming
        loader = ShuffledImageLoader(dataset=image_set, plan=IMAGE_PLAN, batch_size=4, steps_per_epoch=steps_per_epoch)
        loader.set_epoch(epoch)
        labels += collect_labels(loader)
    passes = np.reshape(labels, (2 * steps_per_epoch, 10))
    assert (np.sort(passes) == np.arange(10)).all()
    assert len(np.unique(passes, axis=0)) == len(passes)


def test_outliers_are_unlabelled_and_augmentations_are_applied(image_set):
    augmentations = [lambda images, generator: images + 100]
    loader = ShuffledImageLoader(
        dataset=image_set, plan=IMAGE_PLAN, batch_size=4, outliers=0.5, augmentations=augmentations
    )
    batch = next(iter(loader))
    assert batch["label"][4:, 0].tolist() == [IGNORE_INDEX] * 2
    torch.testing.assert_close(batch["image"][:4].mean((2, 3)), batch["label"][:4] + 100.0)


def test_full_image_loader_yields_one_case_per_batch(volumes):
    batches = list(FullImageLoader(dataset=volumes, plan=VOLUME_PLAN))
    assert [batch["names"] for batch in batches] == [["a"], ["b"], ["c"]]
    assert torch.equal(batches[1]["label"][0], volumes[1].targets.long())


def test_full_image_loader_shuffles_in_a_fixed_order(image_set):
    loader = FullImageLoader(dataset=image_set, plan=IMAGE_PLAN, batch_size=4, shuffle=True)
    labels = collect_labels(loader)
    assert labels == collect_labels(loader) != sorted(labels) == list(range(10))
    assert [int(name) for batch in loader for name in batch["names"]] == labels


def test_inference_loader_records_failures_and_continues(tmp_path):
    cases = [Case(name, (write_image(tmp_path / f"{name}.png", np.zeros((8, 8), np.uint8)),)) for name in "abcde"]
    cases[1].images[0].write_text("not an image")
    write_image(cases[2].images[0], np.full((8, 8, 3), (200, 0, 0), np.uint8))
    slide = Case("slide", (tmp_path / "slide.svs",), is_slide=True)
    loader = InferenceLoader(dataset=[slide, *cases], preprocessing=Preprocessd("image", IMAGE_PLAN), batch_size=2)
    assert [[case.name for case in batch["case"]] for batch in loader] == [["a", "d"], ["e"]]
    assert [case.name for case, _ in loader.failures] == ["b", "c"]
    assert loader.slides == [slide]
